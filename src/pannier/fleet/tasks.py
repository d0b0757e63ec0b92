"""Background work that cannot fail unnoticed."""

import asyncio
import logging
from collections.abc import Callable, Coroutine

from pannier.errors import PannierError, RunnerError

log = logging.getLogger("pannier.fleet")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None], on_error: Callable[[PannierError], object]) -> None:
        """`on_error` must end the wait of whoever counts on the work."""

        def finished(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                on_error(explained(error))

        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(finished)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


def explained(error: BaseException) -> PannierError:
    """Any exception, as an error that a client may see. A bug is logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, PannierError):
        return error
    if isinstance(error, OSError):
        return RunnerError(f"the server could not run the model: {error.strerror}; see to that, and try again")
    log.error("The fleet hit a bug.", exc_info=error)
    return RunnerError(f"internal error ({type(error).__name__}); the server's log has the details")
