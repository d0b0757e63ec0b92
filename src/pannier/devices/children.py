"""Asking a driver from a short-lived child, so that the server neither loads it nor hangs with it."""

import os
import subprocess
import sys

import msgspec

from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.planner.plan import Device

DEADLINE_S = 30


def list_devices(module: str) -> list[Device] | None:
    """The devices that a module prints, or None if it fails or is late."""
    command = [sys.executable, "-P", "-m", module]
    environment = {**PROCESS_ENVIRONMENT, **os.environ}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=DEADLINE_S, check=True
        )
        return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=list[Device])
    except (subprocess.SubprocessError, msgspec.DecodeError):
        return None
