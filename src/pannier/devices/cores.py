"""How many threads are worth starting."""

import psutil

from pannier.devices import linux


def thread_count() -> int:
    """One per physical core that may be used. Threads wait for each other, so a throttled one slows them all."""
    cores = linux.allowed_cores() or psutil.cpu_count(logical=False) or 1
    return max(1, min(cores, int(linux.cpu_quota() or cores)))
