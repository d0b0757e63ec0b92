"""The tensors of a model, as they lie in its files."""

import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pannier.engine.llama.library import ffi, lib, text
from pannier.errors import RunnerError
from pannier.planner.plan import Files


class Stored(NamedTuple):
    """Where one tensor is."""

    path: str
    offset: int
    size: int
    kind: int


class Matrix:
    """A tensor that is mapped, not read, so it shares its pages with the loaded model."""

    def __init__(self, stored: Stored, width: int) -> None:
        self._kind, self._width = stored.kind, width
        data = np.memmap(stored.path, np.uint8, "r", stored.offset, (stored.size,))
        self._rows = np.asarray(data).reshape(-1, lib.ggml_row_size(stored.kind, width))

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, numbers: list[int]) -> NDArray[np.float32]:
        packed = self._rows[numbers]
        if self._kind == lib.GGML_TYPE_F32:
            return packed.view(np.float32)
        floats = np.empty((len(numbers), self._width), np.float32)
        widen = lib.ggml_get_type_traits(self._kind).to_float
        widen(ffi.from_buffer(packed), ffi.from_buffer("float[]", floats), floats.size)
        return floats


def index(files: Files) -> dict[str, Stored]:
    """By name, over all shards."""
    found = {}
    for path in (files.weights, *files.more_weights):
        if not (header := lib.gguf_init_from_file(os.fsencode(path), {"no_alloc": True, "ctx": ffi.NULL})):
            raise RunnerError("the model's file cannot be read any more; pull or create the model again")
        for number in range(lib.gguf_get_n_tensors(header)):
            offset = lib.gguf_get_data_offset(header) + lib.gguf_get_tensor_offset(header, number)
            size, kind = lib.gguf_get_tensor_size(header, number), lib.gguf_get_tensor_type(header, number)
            found[text(lib.gguf_get_tensor_name(header, number))] = Stored(path, offset, size, kind)
        lib.gguf_free(header)
    return found
