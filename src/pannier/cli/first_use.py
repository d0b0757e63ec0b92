"""What comes before a command that runs llama.cpp on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from pannier import llama_build
from pannier.cli.display.progress import reporting
from pannier.cli.display.terminal import note
from pannier.installer.steps import Report, Step
from pannier.settings import Settings


def prepare_engine() -> None:
    """Install an engine if there is none. This process and its children then keep it, whichever is selected later."""
    from pannier.installer import engines

    if not llama_build.has_engine():
        from pannier.installer import installing  # slow to import, and needed once

        note("Pannier has no engine yet, so it installs llama.cpp first. This happens once.")
        with showing_steps() as report:
            installing.ensure(report)
    llama_build.libraries()  # a wrong folder is reported now, rather than at the first load
    engines.hold(llama_build.folder())
    os.environ["PANNIER_ENGINE"] = str(llama_build.folder())


@contextmanager
def showing_steps() -> Iterator[Report]:
    with reporting() as report:

        def show(step: Step) -> None:
            for line in step.status.splitlines():
                report(asdict(step) | {"status": line})

        yield show


def unused_device_warnings(*, needs_rpc: bool) -> list[str]:
    from pannier.devices import support

    own_build = llama_build.installed_name() is None
    return support.warnings(llama_build.backends(), support.gpus(), needs_rpc=needs_rpc, own_build=own_build)


def prepare_server(settings: Settings) -> None:
    """Prepare an engine, and warn of the devices that it will not use."""
    prepare_engine()
    for warning in unused_device_warnings(needs_rpc=bool(settings.workers)):
        note(f"Warning: {warning}")
