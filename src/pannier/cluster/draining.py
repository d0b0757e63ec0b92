"""How a machine's command asks its replica to drain, and learns that it has. Ray stands between the two processes."""

import asyncio
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_S = 0.1


class DrainSignal:
    def __init__(self, folder: Path) -> None:
        self._flag, self._lock = folder / "drain", FileLock(folder / "serving.lock")

    def serving(self) -> AbstractContextManager[object]:
        """The replica holds this until it has drained, or dies."""
        return self._lock

    async def asked(self) -> None:
        while not self._flag.exists():  # noqa: ASYNC110 (another process sets it)
            await asyncio.sleep(_POLL_S)

    def ask_and_wait(self, timeout_s: float) -> None:
        self._flag.touch()
        with suppress(Timeout), self._lock.acquire(timeout_s, _POLL_S):
            pass
