"""Shares a runner between clients, so that one with many requests delays itself more than the others."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from pannier.engine.schedule.request import ScheduledRequest


class FairQueue:
    """The requests that wait for a slot: a queue for each client, and the clients in turn."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[ScheduledRequest]] = {}  # the client that was served longest ago first

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[ScheduledRequest]:
        return (request for queue in self._queues.values() for request in queue)

    def add(self, request: ScheduledRequest, *, first: bool = False) -> None:
        queue = self._queues.setdefault(request.client, deque())
        queue.insert(0 if first else len(queue), request)

    def remove(self, request: ScheduledRequest, *, served: bool = False) -> None:
        queue = self._queues[request.client]
        queue.remove(request)
        if served or not queue:
            del self._queues[request.client]
        if queue:
            self._queues[request.client] = queue

    def in_order(self, running: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        """Each next request is of the client that would then have the fewest running."""
        held = _held(running)
        ranked = (pair for client, queue in self._queues.items() for pair in enumerate(queue, held[client]))
        return [request for _, request in sorted(ranked, key=lambda pair: pair[0])]

    def owed_a_slot(self, running: Sequence[ScheduledRequest]) -> set[str]:
        """The waiting clients that would still have no more slots than another, if they took one of its."""
        held = _held(running)
        most = max(held.values(), default=0)
        return {client for client in self._queues if held[client] + 1 < most}


def must_yield(requests: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
    """Those of batch priority, if there is any other."""
    yielding = [request for request in requests if request.yields]
    return yielding if len(yielding) < len(requests) else []


def first_to_pause(running: Sequence[ScheduledRequest]) -> ScheduledRequest:
    """The newest request of the client with the most."""
    held = _held(running)
    return max(reversed(running), key=lambda request: held[request.client])


def by_client(requests: Sequence[ScheduledRequest]) -> list[list[ScheduledRequest]]:
    """Each client's requests, the client with the least to prefill first."""
    groups: dict[str, list[ScheduledRequest]] = {}
    for request in requests:
        groups.setdefault(request.client, []).append(request)
    return sorted(groups.values(), key=lambda group: sum(request.uncomputed for request in group))


def _held(running: Sequence[ScheduledRequest]) -> Counter[str]:
    return Counter(request.client for request in running)
