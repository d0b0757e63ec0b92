"""Moves the KV cache of sequences between the context and shared memory, within what the server has lent."""

import queue
import threading
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np

from pannier.engine.ipc import shared_memory
from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.protocol import Address, FileRange, Forget, Message, Repaid, Saved, Wanted
from pannier.engine.ipc.shared_memory import MappedFile, Segment
from pannier.engine.llama.context import Context
from pannier.engine.schedule.actions import Restore, Save
from pannier.engine.schedule.prefix_cache import PrefixCache
from pannier.errors import RunnerError

_SIZE = np.dtype("<u8")
_MOST_CHECKPOINT_BYTES = 8 << 30


class SnapshotIO:
    """A snapshot's bytes are the sizes of its parts, the sequence's state, and that of each checkpoint."""

    def __init__(self, context: Context, cache: PrefixCache, pipe: Pipe, largest_bytes: int) -> None:
        self._context = context
        self._cache, self._index = cache, cache.snapshots
        self._pipe = pipe
        self._largest_bytes = largest_bytes
        self._loan_bytes = self._checkpoint_bytes = 0
        self._owes = False  # a Repaid
        self._outgoing: dict[str, Segment] = {}  # until the server holds them
        self._delivered: Segment | MappedFile | None = None
        self._later: queue.SimpleQueue[tuple[Segment | None, Message]] = queue.SimpleQueue()
        threading.Thread(target=self._send_in_turn, daemon=True).start()

    @property
    def handing_over(self) -> bool:
        return bool(self._outgoing)

    def lend(self, loan_bytes: int) -> None:
        self._owes, self._loan_bytes = loan_bytes < self._loan_bytes, loan_bytes
        self.keep_within_loan()

    def keep_within_loan(self) -> None:
        """Checkpoints may take half of it."""
        self._checkpoint_bytes = self._cache.limit_checkpoints(min(self._loan_bytes // 2, _MOST_CHECKPOINT_BYTES))
        if self._owes and self._free_bytes >= 0:
            self._owes = False
            self._pipe.send(Repaid())

    def save(self, action: Save) -> None:
        """The step waits only until the cells are copied. With no memory for that, the snapshot is given up."""
        if segment := self._write(action):
            self._outgoing[action.snapshot.id] = segment
            self._later.put((segment, Saved(action.snapshot, segment.address, [old.id for old in action.replaces])))
        else:
            self._index.undo(action)

    def fetch(self, snapshot_id: str) -> None:
        self._later.put((None, Wanted(snapshot_id)))  # behind the snapshot, if that is still on its way

    def kept(self, snapshot_id: str) -> None:
        self._outgoing.pop(snapshot_id).close()
        self.keep_within_loan()

    def forget(self, snapshot_ids: list[str]) -> None:
        for snapshot_id in snapshot_ids:
            self._index.forget(snapshot_id)

    def deliver(self, snapshot_id: str, place: Address | FileRange | None) -> None:
        """Hold a snapshot for the next restore, if it is still there."""
        self.drop_delivery()
        if place:
            with suppress(OSError):
                self._delivered = MappedFile(place) if isinstance(place, FileRange) else shared_memory.attach(place)
        self._index.deliver(snapshot_id, found=self._delivered is not None)

    def drop_delivery(self) -> None:
        if self._delivered:
            self._delivered.close()
        self._delivered = self._index.delivered = None

    def restore(self, action: Restore) -> None:
        assert self._delivered
        try:
            self._load(action, self._delivered.view())
        except RunnerError:
            self._pipe.send(Forget([action.snapshot_id]))  # or the next runner would die of it too
            raise
        self.drop_delivery()

    @property
    def _free_bytes(self) -> int:
        return self._loan_bytes - self._checkpoint_bytes - sum(each.address.size for each in self._outgoing.values())

    def _send_in_turn(self) -> None:
        while True:
            segment, message = self._later.get()
            if segment:
                segment.publish()
            self._pipe.send(message)

    def _write(self, action: Save) -> Segment | None:
        checkpoints = [checkpoint.state for checkpoint in action.checkpoints]
        sizes = np.array([self._context.state_size(action.slot), *map(len, checkpoints)], _SIZE)
        size = sizes.nbytes + int(sizes.sum())
        if size > min(self._free_bytes, self._largest_bytes):
            return None
        try:
            segment = shared_memory.create(size)
        except OSError:
            return None
        data = segment.writable()
        data[: sizes.nbytes] = sizes.tobytes()
        whole, *states = _parts(data, len(sizes))
        self._context.save(action.slot, into=whole)
        for state, checkpoint in zip(states, checkpoints, strict=True):
            state[:] = checkpoint
        return segment

    def _load(self, action: Restore, data: memoryview) -> None:
        whole, *states = _parts(data, 1 + len(action.checkpoints))
        for checkpoint, state in zip(action.checkpoints, states, strict=True):
            checkpoint.state = bytes(state)
        self._context.load(action.slot, whole)


def _parts(data: memoryview, count: int) -> list[memoryview]:
    sizes = np.frombuffer(data, _SIZE, count)
    return [data[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=sizes.nbytes))]
