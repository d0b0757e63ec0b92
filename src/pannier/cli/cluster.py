"""`pannier cluster`."""

import ipaddress
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import click

from pannier.address import split_host
from pannier.cli.display.terminal import note
from pannier.cli.first_use import prepare_engine, prepare_server
from pannier.cli.serve import ServeCommand
from pannier.errors import PannierError
from pannier.settings import Settings

_PORT = 11480
_NAME = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)

_name_option = click.option("--name", help="This node's name in `ps`, the metrics and the page. [default: its host's]")


@click.group()
def cluster() -> None:
    """Serve from several machines."""


@cluster.command(cls=ServeCommand)
@click.argument("address")
@_name_option
@click.option("--front-only", is_flag=True, help="Run no model on this machine.")
def head(address: str, name: str | None, front_only: bool) -> None:
    """Start the server as the head of a cluster. ADDRESS is where other machines reach this one: HOST[:PORT]."""
    from pannier.api import server
    from pannier.cluster import machine, tokens

    machine.require_ray()
    settings, (ip, port), name = Settings.from_env(), _resolve(address), "" if front_only else _node_name(name)
    if front_only:
        prepare_engine()  # `create` checks and quantises models with it
    else:
        prepare_server(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with machine.heading(ip, port, name, tokens.of_head(settings.state_dir), settings) as make_fleet:
        note(f"To add a machine, run there: {tokens.VARIABLE}=TOKEN pannier cluster join {ip}:{port}")
        note("`pannier cluster token` prints TOKEN here.")
        server.serve(settings, make_fleet=make_fleet)


@cluster.command()
@click.argument("address")
@_name_option
@click.option("--token-file", type=Path, metavar="FILE", help="Read the token here, not in PANNIER_CLUSTER_TOKEN.")
def join(address: str, name: str | None, token_file: Path | None) -> None:
    """Run models for the head at ADDRESS. SIGTERM or Ctrl+C drains this node."""
    from pannier.cluster import machine, tokens

    machine.require_ray()
    settings, (ip, port), name = Settings.from_env(), _resolve(address), _node_name(name)
    secret = tokens.given(token_file)
    prepare_server(settings)
    for name_of_signal in ("SIGTERM", "SIGHUP"):
        signal.signal(signal.Signals[name_of_signal], signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        machine.join(ip, port, name, secret, settings, lambda text: note(f"{time.strftime('%FT%T')} {text}"))


@cluster.command()
def token() -> None:
    """Print the token with which machines join this head."""
    from pannier.cluster import tokens

    print(tokens.of_head(Settings.from_env().state_dir))


def _resolve(address: str) -> tuple[str, int]:
    try:
        host, port = split_host(address)
        ip = socket.gethostbyname(host or "0.0.0.0")
    except (ValueError, OSError) as error:
        raise PannierError(f"{address!r}: {error}; write the head's IPv4 address or name, like 10.0.0.1") from None
    if ipaddress.ip_address(ip).is_unspecified:
        raise PannierError(f"{address!r} names no one address; write the one that nodes reach, like 10.0.0.1")
    return ip, port or _PORT


def _node_name(given: str | None) -> str:
    if not _NAME.fullmatch(name := socket.gethostname() if given is None else given):
        raise PannierError(
            f"{name!r} cannot name a node; give --name up to 63 letters and digits, with . _ or - between them"
        )
    return name
