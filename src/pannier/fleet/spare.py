"""Keeps one runner started ahead of need: it has imported everything and touched no GPU."""

import asyncio

from pannier.fleet.process import RunnerProcess


class Spare:
    def __init__(self) -> None:
        self._next: asyncio.Task[RunnerProcess] | None = None

    def replenish(self) -> None:
        self._next = self._next or asyncio.create_task(RunnerProcess.start())

    async def take(self) -> RunnerProcess:
        """The caller replenishes, at a time when the start will not compete with an answer."""
        starting, self._next = self._next, None
        process = await starting if starting else None
        return process if process and not process.ended.done() else await RunnerProcess.start()

    async def close(self) -> None:
        if self._next:
            await (await self.take()).stop()
