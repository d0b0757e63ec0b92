"""The work before an answer, which the choices of one request do once between them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, Self


class Preparation:
    """Each choice enters it. What the first to come makes, and puts on `held`, lasts until the last has left."""

    def __init__(self) -> None:
        self.held = AsyncExitStack()
        self._turn = asyncio.Lock()
        self._results: dict[str, Any] = {}
        self._choices = 0

    async def __aenter__(self) -> Self:
        self._choices += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._choices -= 1
        if not self._choices:
            self._results.clear()
            await self.held.aclose()

    async def once[T](self, step: str, work: Callable[[], Awaitable[T]]) -> T:
        if step not in self._results:
            async with self._turn:
                if step not in self._results:
                    self._results[step] = await work()
        result: T = self._results[step]
        return result
