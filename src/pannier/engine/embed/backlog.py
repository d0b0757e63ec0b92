"""Decides which passages share a batch. Pure: it knows passages only by their lengths."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

_SPARE_ROOM = 32  # passages seldom fill a share exactly, and each batch costs as much as two dozen tokens


class Pick(NamedTuple):
    request: int
    passage: int


class Backlog:
    """The passages that wait, by request."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[tuple[int, int]]] = {}  # in turn order: (length, passage), shortest first
        self._clients: dict[int, str] = {}
        self._yielding: set[int] = set()
        self._tokens = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, request: int, lengths: Iterable[int], client: str = "", yields: bool = False) -> None:
        if passages := sorted((length, passage) for passage, length in enumerate(lengths)):
            self._waiting[request], self._clients[request] = passages, client
            self._tokens += sum(length for length, _ in passages)
            if yields:
                self._yielding.add(request)

    def remove(self, request: int) -> None:
        self._clients.pop(request, None)
        self._yielding.discard(request)
        self._tokens -= sum(length for length, _ in self._waiting.pop(request, []))

    def pack(self, room: int, slots: int, lanes: int = 1) -> Sequence[Pick]:
        """Take the next batch: at most `slots` passages of `room` tokens in all, or a single longer one.

        Clients take turns to open a batch, and so do each client's requests, with their longest passage. So neither a
        small request nor a long passage waits for a large request to finish. The room left goes round the requests,
        each giving its longest that fits. Requests that yield get nothing while another waits.
        With several lanes the last batches are smaller, so that all lanes end together.
        """
        if lanes > 1:
            room = min(room, self._tokens // lanes + _SPARE_ROOM)
        order = [request for request in self._waiting if request not in self._yielding] or list(self._waiting)
        for request in [*order[1:], order[0]]:
            if self._clients[request] == self._clients[order[0]]:
                self._waiting[request] = self._waiting.pop(request)
        room = max(room, self._waiting[order[0]][-1][0])
        picks: list[Pick] = []
        for request in order:  # grows: a request that gave a passage is asked again after the others
            passages = self._waiting[request]
            if fitting := bisect_right(passages, room, key=itemgetter(0)):
                length, passage = passages.pop(fitting - 1)
                picks.append(Pick(request, passage))
                room -= length
                self._tokens -= length
                if passages:
                    order.append(request)
                else:
                    self.remove(request)
            if len(picks) == slots:
                break
        return picks
