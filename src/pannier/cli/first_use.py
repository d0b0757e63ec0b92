"""What comes before a command that runs a model on this machine."""

from pannier.cli.display.terminal import note
from pannier.settings import Settings


def warn_of_unused_devices(settings: Settings) -> None:
    from pannier.devices import support

    for warning in support.check(needs_rpc=bool(settings.workers)).warnings:
        note(f"Warning: {warning}")
