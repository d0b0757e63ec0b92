"""The host's memory."""

import psutil

from pannier.devices import linux
from pannier.planner.plan import HOST, Device


def probe(budget_bytes: int | None = None) -> Device:
    """The host as a device, within its cgroup and the budget. Page cache is free unless a process has it mapped."""
    machine = psutil.virtual_memory()
    limits = [(max(0, machine.available - linux.mapped_bytes()), machine.total)]
    if group := linux.memory():
        limits.append(group)
    if budget_bytes is not None:
        limits.append((budget_bytes, budget_bytes))
    return Device(HOST, HOST, min(free for free, _ in limits), min(total for _, total in limits), "host")


def free_bytes() -> int:
    return probe().free_bytes
