"""How long operations say where they are."""

import threading
import time
from collections.abc import Callable

from msgspec import Struct

INTERVAL_S = 0.06


class Progress(Struct, frozen=True, omit_defaults=True):
    """One line of Ollama's progress streams. Clients draw a bar for each digest."""

    status: str
    digest: str = ""
    total: int = 0
    completed: int = 0


Report = Callable[[Progress], None]


class Meter:
    """Reports the progress of one bar, no more often than a person can follow it. Safe to share between threads."""

    def __init__(self, report: Report, status: str, digest: str) -> None:
        self._report, self._status, self._digest = report, status, digest
        self._lock = threading.Lock()
        self._next_s = 0.0

    def __call__(self, completed: int, total: int) -> None:
        with self._lock:
            if completed == total or time.monotonic() >= self._next_s:
                self._next_s = time.monotonic() + INTERVAL_S
                self._report(Progress(self._status, self._digest, total, completed))


def tell(report: Report, notice: str) -> None:
    """Pass on what the store has to say after a change, if anything."""
    if notice:
        report(Progress(notice))
