"""The latest things that an operator would want to know of: the fleet's log, and requests that the server failed."""

import logging
import time
from collections import deque
from itertools import count

from msgspec import Struct

_KEPT = 100
_LONGEST = 1000  # characters


class Notice(Struct):
    id: int
    text: str
    alarming: bool
    time: float  # of its latest occurrence, in seconds since the epoch
    times: int = 1


class EventLog:
    """A repeat of the latest event is counted, so that a burst of refusals does not push out its cause."""

    def __init__(self) -> None:
        self._notices: deque[Notice] = deque(maxlen=_KEPT)
        self._ids = count()

    def add(self, text: str, *, alarming: bool) -> None:
        text = text.partition("\n")[0][:_LONGEST]  # llama.cpp's own output may follow
        if self._notices and (latest := self._notices[-1]).text == text:
            latest.time, latest.times = time.time(), latest.times + 1
        else:
            self._notices.append(Notice(next(self._ids), text, alarming, time.time()))

    def add_record(self, record: logging.LogRecord) -> None:
        self.add(record.getMessage(), alarming=record.levelno >= logging.WARNING)

    def newest_first(self) -> list[Notice]:
        return list(reversed(self._notices.copy()))  # another thread may log meanwhile
