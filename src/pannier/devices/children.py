"""Asking a driver from a short-lived child, so that the server neither loads it nor hangs with it."""

import os
from contextlib import closing

import msgspec

from pannier.child import Child, ChildFailedError
from pannier.devices.environment import PROCESS_ENVIRONMENT

DEADLINE_S = 30


def list_devices[T](module: str, kind: type[T]) -> T | None:
    """The devices that a module prints, or None if it fails or is late."""
    try:
        with closing(Child(module, {**PROCESS_ENVIRONMENT, **os.environ})) as child:
            return msgspec.json.decode(child.last_line(DEADLINE_S), type=kind)
    except ChildFailedError, msgspec.DecodeError:
        return None
