"""Moves the state of sequences between the context and the server."""

from itertools import accumulate, pairwise

import numpy as np

from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.protocol import Forget, Saved
from pannier.engine.llama.context import Context
from pannier.engine.schedule.actions import Restore, Save
from pannier.errors import RunnerError

_SIZE = np.dtype("<u8")


class SnapshotIO:
    """A snapshot's bytes are the sizes of its parts, the sequence's state, and that of each checkpoint."""

    def __init__(self, context: Context, pipe: Pipe, largest_bytes: int) -> None:
        self._context = context
        self._pipe = pipe
        self._largest_bytes = largest_bytes
        self.delivery = memoryview(b"")

    def save(self, action: Save) -> None:
        """One that is too large is not sent. The catalogue learns that when it asks for it."""
        checkpoints = [checkpoint.state for checkpoint in action.checkpoints]
        if self._context.state_size(action.slot) + sum(map(len, checkpoints)) > self._largest_bytes:
            return
        parts = [self._context.save(action.slot), *checkpoints]
        sizes = np.array([len(part) for part in parts], _SIZE).tobytes()
        self._pipe.send_later([sizes, *parts], Saved(action.snapshot, action.replaces))

    def restore(self, action: Restore) -> None:
        data, self.delivery = self.delivery, memoryview(b"")
        sizes = np.frombuffer(data, _SIZE, 1 + len(action.checkpoints))
        whole, *states = (data[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=sizes.nbytes)))
        for checkpoint, state in zip(action.checkpoints, states, strict=True):
            checkpoint.state = bytes(state)
        try:
            self._context.load(action.slot, whole)
        except RunnerError:
            self._pipe.send(Forget([action.snapshot_id]))  # or the next runner would die of it too
            raise
