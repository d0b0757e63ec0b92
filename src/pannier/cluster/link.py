"""The way between the front and one node: a stream of reports one way, and batches of orders the other."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from typing import Protocol


class Link(Protocol):
    """Each call of `reports` begins an epoch, with a higher number. That ends all the work of the one before."""

    name: str

    def reports(self, epoch: int) -> AsyncGenerator[bytes]: ...

    async def send(self, epoch: int, batch: bytes) -> None: ...


class Directory(Protocol):
    async def links(self) -> Mapping[str, Link]:
        """The nodes that have joined and not left, by an id that a node loses when it leaves."""
        ...


class Outbox[M]:
    """Messages that wait to cross a link. A crossing costs far more than a message, so they cross together."""

    def __init__(self) -> None:
        self._messages: list[M] = []
        self._filled = asyncio.Event()

    def put(self, message: M) -> None:
        self._messages.append(message)
        self._filled.set()

    async def take(self, timeout_s: float | None = None) -> list[M]:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._filled.wait()
        self._filled.clear()
        messages, self._messages = self._messages, []
        return messages


class Questions[A]:
    """Messages that get one answer each, under their id."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Future[A]] = {}

    async def ask(self, send: Callable[[int], None]) -> A:
        answer = self._open[id_ := next(self._ids)] = asyncio.Future[A]()
        try:
            send(id_)
            return await answer
        finally:
            del self._open[id_]

    def answer(self, id_: int, answer: A) -> None:
        if (waiting := self._open.get(id_)) and not waiting.done():
            waiting.set_result(answer)

    def answer_all(self, answer: A) -> None:
        for id_ in self._open:
            self.answer(id_, answer)
