"""Moves the state of sequences between the context and the server."""

from itertools import accumulate, pairwise

import numpy as np

from pannier.engine.actions import Restore, Shelve
from pannier.engine.context import Context
from pannier.engine.link import Link
from pannier.engine.protocol import Forget, Shelved
from pannier.errors import RunnerError

_SIZE = np.dtype("<u8")


class Shelving:
    """A snapshot's bytes are the sizes of its parts, the sequence's state, and that of each checkpoint."""

    def __init__(self, context: Context, link: Link, largest_bytes: int) -> None:
        self._context = context
        self._link = link
        self._largest_bytes = largest_bytes
        self.delivery = memoryview(b"")

    def shelve(self, action: Shelve) -> None:
        """One that is too large is not sent. The catalogue learns that when it asks for it."""
        checkpoints = [checkpoint.state for checkpoint in action.checkpoints]
        if self._context.state_size(action.slot) + sum(map(len, checkpoints)) > self._largest_bytes:
            return
        parts = [self._context.save(action.slot), *checkpoints]
        sizes = np.array([len(part) for part in parts], _SIZE).tobytes()
        self._link.send_later([sizes, *parts], Shelved(action.snapshot, action.replaces))

    def restore(self, action: Restore) -> None:
        data, self.delivery = self.delivery, memoryview(b"")
        sizes = np.frombuffer(data, _SIZE, 1 + len(action.checkpoints))
        whole, *states = (data[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=sizes.nbytes)))
        for checkpoint, state in zip(action.checkpoints, states, strict=True):
            checkpoint.state = bytes(state)
        try:
            self._context.load(action.slot, whole)
        except RunnerError:
            self._link.send(Forget([action.snapshot_id]))  # or the next runner would die of it too
            raise
