"""Whether a new engine works on this machine. It is loaded only in children, which it may crash."""

import os
from contextlib import closing
from pathlib import Path

import msgspec

from pannier.child import Child, ChildFailedError
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.engine.ipc import capabilities
from pannier.errors import PannierError


def self_test(libraries: Path) -> list[str]:
    """Return a warning for each capability that the engine lacks."""
    try:
        return capabilities.self_test(libraries).warnings()
    except capabilities.UnfitBuildError as error:
        raise PannierError(f"it failed its self-test: {error.failure}") from None


def finds_gpu(libraries: Path) -> bool:
    """A backend whose driver is missing is passed over in silence, so the self-test does not notice."""
    # The engine outlasts whatever hides the cards from this one run.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    environment = PROCESS_ENVIRONMENT | environment | {"PANNIER_ENGINE": str(libraries)}
    try:
        with closing(Child("pannier.engine.programs.probe", environment)) as child:
            return bool(msgspec.json.decode(child.last_line(capabilities.DEADLINE_S)))
    except ChildFailedError, msgspec.DecodeError:
        return False
