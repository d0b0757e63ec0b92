"""How many threads are worth starting. Threads wait for each other, so one that is slow or throttled slows them all."""

import sys

import psutil

from pannier.devices import linux, macos, windows
from pannier.devices.readings import Cores


def thread_count() -> int:
    return threads_for(_cores(), linux.cpu_quota())


def threads_for(cores: Cores, quota: float | None) -> int:
    """One per performance core, within the quota. Efficiency cores serve only a process that is allowed no others."""
    count = cores.performance or cores.efficiency
    return max(1, min(count, int(quota or count)))


def _cores() -> Cores:
    if sys.platform == "darwin":
        found = macos.cores()
    elif sys.platform == "win32":
        found = windows.cores()
    else:
        found = linux.cores()
    return found or Cores(psutil.cpu_count(logical=False) or 1)
