"""The host's memory."""

import sys

import psutil

from pannier.devices import linux, macos
from pannier.planner.plan import HOST, Device


def probe(budget_bytes: int | None = None, snapshot_bytes: int = 0) -> Device:
    """The host as a device, within its cgroup and the budget. Page cache counts as free."""
    machine = psutil.virtual_memory()
    available = (macos.available_bytes() if sys.platform == "darwin" else None) or machine.available
    limits = [(max(0, available - linux.mapped_bytes(snapshot_bytes=snapshot_bytes)), machine.total)]
    if group := linux.memory():
        limits.append(group)
    if budget_bytes is not None:
        limits.append((budget_bytes, budget_bytes))
    return Device(HOST, HOST, min(free for free, _ in limits), min(total for _, total in limits), "host")


def free_bytes() -> int:
    return probe().free_bytes
