"""The input of one call to llama_decode."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

Run = tuple[list[int], int, int, int]  # cells, the first one's position, their slot, how many at the end are outputs


class Batch:
    """A llama_batch over arrays of our own, which numpy fills a run at a time."""

    def __init__(self, size: int) -> None:
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._wanted = np.zeros(size, np.int8)
        self._ones, self._slots = np.ones(size, np.int32), np.zeros(size, np.int32)
        self._slot_pointers = self._slots.ctypes.data + np.arange(size, dtype=np.uintp) * self._slots.itemsize
        arrays: dict[str, NDArray[Any]] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._ones,
            "seq_id": self._slot_pointers,
            "logits": self._wanted,
        }
        kinds: dict[str, Any] = {field[0]: field[1] for field in llama_cpp.llama_batch._fields_}
        self.native = llama_cpp.llama_batch(
            **{name: array.ctypes.data_as(kinds[name]) for name, array in arrays.items()}
        )

    def fill(self, runs: list[Run]) -> int:
        """Return the number of outputs."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        for cells, position, slot, outputs in runs:
            count = len(cells)
            tokens += cells
            positions += range(position, position + count)
            slots += [slot] * count
            wanted += [0] * (count - outputs) + [1] * outputs
        size = self.native.n_tokens = len(tokens)
        self._tokens[:size], self._positions[:size] = tokens, positions
        self._slots[:size], self._wanted[:size] = slots, wanted
        return sum(wanted)

    def with_embeddings(self, rows: NDArray[np.float32]) -> Any:
        """What was filled in, with a row of embeddings in place of each token."""
        self._embeddings = rows  # the structure does not keep them alive
        native: Any = llama_cpp.llama_batch.from_buffer_copy(self.native)
        native.token, native.embd = None, rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return native
