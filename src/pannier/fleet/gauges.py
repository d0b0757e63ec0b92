"""Readings of the devices for people to look at. No plan is made from them, and none waits for them."""

import asyncio
import math
import time
from collections.abc import Collection

from pannier.devices.machine import Machine
from pannier.fleet.tasks import Tasks, log
from pannier.planner.plan import Device
from pannier.settings import Settings

_FRESH_S = 1.5
_REST_FACTOR = 10  # some GPUs are probed in a child process, so a probe takes at most a tenth of the time
_LONGEST_REST_S = 15.0
_PATIENCE_S = 0.25


class Gauges:
    """Probes only while someone asks."""

    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self._machine = Machine(settings.workers, settings.ram_bytes, settings.integrated_gpus)
        self._tasks = tasks
        self._devices: list[Device] = []
        self._due = -math.inf
        self._probed = asyncio.Event()

    async def read(self, busy: Collection[str], snapshot_bytes: int, *, wait: bool) -> list[Device]:
        """A probe may take seconds. Without `wait`, the reading before it is returned, which at first is empty."""
        if time.monotonic() >= self._due:
            self._due = math.inf
            self._probed.clear()
            self._tasks.start(self._probe(busy, snapshot_bytes), lambda error: log.warning("%s", error))
        try:
            async with asyncio.timeout(None if wait else _PATIENCE_S):
                await self._probed.wait()
        except TimeoutError:
            pass
        return self._devices

    async def _probe(self, busy: Collection[str], snapshot_bytes: int) -> None:
        started = time.monotonic()
        try:
            self._devices = await asyncio.to_thread(self._machine.probe, busy, snapshot_bytes)
        finally:
            ended = time.monotonic()
            self._due = ended + min(_LONGEST_REST_S, max(_FRESH_S, _REST_FACTOR * (ended - started)))
            self._probed.set()
