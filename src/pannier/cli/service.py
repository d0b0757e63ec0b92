"""`pannier service`."""

import os
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import click

from pannier.address import Address
from pannier.cli.display.terminal import note, table
from pannier.cli.first_use import prepare_server
from pannier.cli.serve import serve
from pannier.errors import PannierError
from pannier.lifeline import exit_when_input_closes
from pannier.service import saved
from pannier.service.manager import Manager
from pannier.settings import Settings

if sys.platform == "win32":
    from pannier.service.windows import RunKey as SystemManager
    from pannier.service.windows import supervise
elif sys.platform == "darwin":
    from pannier.service.launchd import Launchd as SystemManager
else:
    from pannier.service.systemd import Systemd as SystemManager

_START_S = 60


@click.group()
def service() -> None:
    """Start the server at login."""


@service.command()
def install() -> None:
    """Start the server now and at each login, with this shell's settings."""
    from pannier.api.access import check_binding
    from pannier.api.keys.file import KeyFile

    manager, path = SystemManager(), saved.default_path()
    variables = saved.carried(os.environ, Path.cwd())
    settings = Settings.from_env(variables)
    check_binding(settings, KeyFile(settings.state_dir).current())
    address, earlier = settings.address.reachable(), _earlier(path)
    if not address.port:
        raise PannierError("OLLAMA_HOST has port 0, so clients could not find the service; name a port")
    if _listens(address) and not (manager.is_running() and _address(earlier).port == address.port):
        raise PannierError(
            f"port {address.port} is already in use, perhaps by Ollama or `pannier serve`; "
            "stop that server, or choose another port with OLLAMA_HOST"
        )
    prepare_server(settings)
    with saved.saving(variables, path):
        manager.install(path)
    if dropped := sorted(earlier.keys() - variables.keys()):
        note(f"Warning: this shell does not set {', '.join(dropped)}, so the service no longer does.")
    _wait_for(address, manager)
    print(_description(manager, variables, "running, and starts at login"))


@service.command()
def uninstall() -> None:
    """Stop the service and remove it. Models stay."""
    manager = SystemManager()
    if installed := manager.is_installed():
        manager.uninstall()
    saved.default_path().unlink(missing_ok=True)
    print("The service is removed." if installed else "The service is not installed.")


@service.command()
def status() -> None:
    """Show the service. Exits with 1 unless it is running."""
    manager = SystemManager()
    if not manager.is_installed():
        print("The service is not installed; `pannier service install` installs it.")
        sys.exit(1)
    running = manager.is_running()
    state = "running, and starts at login" if running else "stopped; see its log, then run `pannier service install`"
    print(_description(manager, saved.load(saved.default_path()), state))
    sys.exit(not running)


@service.command(hidden=True)
@click.option("--supervised", is_flag=True)
@click.argument("settings_file", type=Path)
@click.pass_context
def run(context: click.Context, supervised: bool, settings_file: Path) -> None:
    """What the service manager starts."""
    if supervised:
        exit_when_input_closes()
    os.environ.update(saved.load(settings_file))
    context.invoke(serve)


if sys.platform == "win32":
    service.command(hidden=True)(supervise)


def _earlier(path: Path) -> dict[str, str]:
    with suppress(PannierError):
        return saved.load(path)
    return {}


def _address(variables: Mapping[str, str]) -> Address:
    return Settings.from_env({"OLLAMA_HOST": variables.get("OLLAMA_HOST", "")}).address


def _listens(address: Address) -> bool:
    with suppress(OSError), socket.create_connection((address.host, address.port), timeout=3):
        return True
    return False


def _wait_for(address: Address, manager: Manager) -> None:
    deadline = time.monotonic() + _START_S
    while not _listens(address):
        if time.monotonic() > deadline:
            raise PannierError(f"the service is installed, but did not start in {_START_S} s; see {manager.log}")
        time.sleep(0.1)


def _description(manager: Manager, variables: Mapping[str, str], state: str) -> str:
    """It names the settings and shows no value, since some are keys."""
    names = f"{', '.join(variables)} (in {saved.default_path()})" if variables else "the defaults"
    return table([("Service", state), ("Address", _address(variables).url), ("Settings", names), ("Log", manager.log)])
