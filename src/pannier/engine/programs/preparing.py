"""Runs the slow parts of requests on side threads, where they hold up no step, and drops those that are cancelled."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.protocol import Refused
from pannier.errors import PannierError

_THREADS = 4
# In characters or tokens. Small work is done sooner than a thread is woken. Large work has one thread, so that it
# keeps no other waiting, and only one piece of it takes memory at a time.
_SMALL = 4096
_LARGE = 1 << 18
UNKNOWN_SIZE = _SMALL


class Preparations:
    def __init__(self, pipe: Pipe, on_bug: Callable[[Exception], object]) -> None:
        self._pipe = pipe
        self._on_bug = on_bug
        self._side, self._bulk = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)
        self._wanted: set[int] = set()

    def start(self, request_id: int, work: Callable[[], None], size: int) -> None:
        self._wanted.add(request_id)
        if size < _SMALL:
            self._run(request_id, work)
        else:
            (self._side if size < _LARGE else self._bulk).submit(self._run, request_id, work)

    def check(self, request_id: int) -> None:
        """Long work calls this between its pieces."""
        if request_id not in self._wanted:
            raise CancelledError

    def end(self, request_id: int) -> bool:
        """Finish or cancel a request's preparation, and say whether it was still wanted."""
        wanted = request_id in self._wanted
        self._wanted.discard(request_id)
        return wanted

    def _run(self, request_id: int, work: Callable[[], None]) -> None:
        try:
            self.check(request_id)
            work()
        except CancelledError:
            pass
        except PannierError as error:
            self.end(request_id)
            self._pipe.send(Refused.of(request_id, error))
        except Exception as error:
            self._on_bug(error)
