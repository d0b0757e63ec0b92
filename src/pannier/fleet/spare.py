"""Keeps one runner started ahead of need: it has imported everything and touched no GPU."""

import asyncio
from collections.abc import Callable

from pannier.fleet.process import RunnerProcess

_WITHIN_S = 20


class Spare:
    def __init__(self) -> None:
        self._next: asyncio.Task[RunnerProcess] | None = None
        self._used = False

    def replenish(self) -> None:
        self._next = self._next or asyncio.create_task(RunnerProcess.start())

    def note_use(self) -> None:
        self._used = True

    async def replenish_when_quiet(self, is_busy: Callable[[], bool]) -> None:
        """In a second with no request, so as to slow none; or after a while, to be there for a crash."""
        for _ in range(_WITHIN_S):
            self._used = False
            await asyncio.sleep(1)
            if not (self._used or is_busy()):
                break
        self.replenish()

    async def take(self) -> RunnerProcess:
        starting, self._next = self._next, None
        process = await starting if starting else None
        return process if process and not process.ended.done() else await RunnerProcess.start()

    async def close(self) -> None:
        if self._next:
            await (await self.take()).stop()
