"""The input of one step."""

import numpy as np
from numpy.typing import NDArray

from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.errors import RunnerError

Rows = NDArray[np.float32]
Run = tuple[list[int], int, int, int]  # cells, the first one's position, their slot, how many at the end are outputs


class Batch:
    """A context's llama_batch_ext."""

    def __init__(self, context: Pointer) -> None:
        self.pointer = ffi.gc(lib.llama_batch_ext_init(context), lib.llama_batch_ext_free)
        self.tokens = self.outputs = 0
        self._position = ffi.new("int32_t[4]")  # an embedding's is read along every axis that the model has

    def fill(self, runs: list[Run], embeddings: Rows | None = None, states: Rows | None = None) -> None:
        """With `embeddings`, a row of them takes the place of each token. An MTP head takes `states` beside them."""
        batch, at, set_position = self.pointer, self._position, lib.llama_batch_ext_set_pos
        add = lib.llama_batch_ext_add_token if embeddings is None else lib.llama_batch_ext_add_embd
        lib.llama_batch_ext_clear(batch)
        size = wanted = 0
        for cells, position, slot, outputs in runs:
            for entry in cells if embeddings is None else _entries(embeddings[size : size + len(cells)]):
                if add(batch, slot, entry) != size:
                    raise RunnerError(f"llama.cpp refused entry {size} of a batch, for sequence {slot}")
                at[0] = position
                set_position(batch, size, at)
                size += 1
                position += 1
            for index in range(size - outputs, size):
                lib.llama_batch_ext_set_output_logits(batch, index, True)
            wanted += outputs
        for index, state in enumerate(() if states is None else _entries(states)):
            if not lib.llama_batch_ext_set_embd_state(batch, index, state):
                raise RunnerError(f"llama.cpp refused the hidden state of entry {index} of a batch")
        self.tokens, self.outputs = size, wanted


def _entries(rows: Rows) -> list[tuple[Pointer, int, int]]:
    """llama.cpp copies each row as it is added."""
    first, width = ffi.from_buffer("float[]", rows), rows.shape[1]
    return [(first + offset, 1, width) for offset in range(0, rows.size, width)]
