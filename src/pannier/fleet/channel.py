"""The results of one command to a runner, in order."""

import asyncio
from collections import deque
from collections.abc import Callable

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Output

Result = Output | protocol.Reply

PROGRESS_TOKENS = 64  # fewer from a runner do not clear a request of its crash


def is_last(result: Result) -> bool:
    return result.ending is not None if isinstance(result, Output) else not isinstance(result, protocol.Counted)


class RunnerLostError(Exception):
    """The runner ended before it answered. Another can be asked."""


class Channel:
    def __init__(self, channel_id: int, request_id: int, on_progress: Callable[[], None] | None) -> None:
        self.id = channel_id
        self.request_id = request_id
        self.results: deque[Result] = deque()
        self.command: type[protocol.Command] | None = None
        self.tokens = 0  # that the runner has sent
        self.digests: set[bytes] = set()  # of the media that the runner keeps for it
        self._on_progress = on_progress
        self._lost = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def needs_steps(self) -> bool:
        """Whether the runner's loop must move, not only its side threads."""
        return self.command in (protocol.Generate, protocol.Embed)

    def put(self, result: Result) -> None:
        self.results.append(result)
        self._wake()
        if isinstance(result, Output):
            self.tokens += len(result.tokens)
            if self._on_progress and self.tokens >= PROGRESS_TOKENS:
                notify, self._on_progress = self._on_progress, None
                notify()

    def lose(self) -> None:
        self._lost = True
        self._wake()

    async def get(self) -> Result:
        while not self.results:
            if self._lost:
                raise RunnerLostError
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        result = self.results.popleft()
        if isinstance(result, protocol.Refused):
            raise result.exception()
        return result

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
