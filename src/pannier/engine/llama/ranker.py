"""Has the device that computes the logits find the largest of each row, so that the host need not read them all.

llama.cpp's own samplers add a chain of nodes for each possible output of each sequence. This is one sampler that adds
one top-k for the whole batch, and leaves the logits where they are for the rows that are needed whole.
"""

from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from pannier.engine.llama.batch import Rows
from pannier.engine.llama.context import Context
from pannier.engine.llama.library import Pointer, callback, ffi, lib
from pannier.errors import RunnerError
from pannier.planner.plan import worker_of

CANDIDATES = 96  # models ask for a top_k of 20 to 64, and penalties need some to spare
_NO_SEQUENCE = -2


def keeps_rows_remote(context: Context) -> bool:
    """Only on a worker, and only if a batch is one graph: each graph overwrites the logits of the one before."""
    model, layers = context.model, context.model.placement.layers
    splits = model.recurrent or model.metadata("general.architecture").startswith("deepseek4")
    return bool(layers and worker_of(layers[-1][0])) and not splits


@dataclass(frozen=True, slots=True)
class RemoteRows:
    """Logits that are still on a worker. A row is fetched when it is asked for."""

    tensor: Pointer
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Rows: ...
    @overload
    def __getitem__(self, index: slice) -> RemoteRows: ...
    def __getitem__(self, index: int | slice) -> Rows | RemoteRows:
        if isinstance(index, slice):
            return RemoteRows(self.tensor, self.rows[index])
        return _fetch(self.tensor, np.empty(self.tensor.ne[0], np.float32), self.rows[index] * self.tensor.nb[1])


class Ranker:
    """It belongs to the context as it is open now, and must outlive that."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._count = min(CANDIDATES, context.model.vocabulary_size)
        self._remote = keeps_rows_remote(context)
        self._tensors: tuple[Pointer, Pointer, Pointer] | None = None  # of the latest graph: logits, ids and scores
        self._table = table = ffi.new("struct llama_sampler_i *")
        self._callbacks = (
            callback(table, "backend_init", lambda *_: True),
            callback(table, "backend_reset", self._begin_graph),
            callback(table, "backend_apply", self._add_nodes),
        )
        # llama.cpp copies all logits to the host, unless every sequence of the batch has a sampler.
        sequences = range(context.shape.slots) if self._remote else [_NO_SEQUENCE]
        self._chains = [self._attach(sequence) for sequence in sequences]

    def outputs(self) -> tuple[Rows | RemoteRows, tuple[NDArray[np.intp], Rows] | None]:
        """Wait for the batch. Return its logits and, unless it ran as several graphs, the largest of each row."""
        rows = self._context.output_rows()
        if not len(rows):
            return rows, None
        if not self._tensors or self._tensors[0].ne[1] != len(rows):
            if self._remote:
                raise RunnerError("a worker ran one batch as several; set PANNIER_DEVICE_SAMPLING=off for this model")
            return rows, None
        logits, ids, scores = self._tensors
        shape = len(rows), self._count
        largest = _fetch(ids, np.empty(shape, np.int32)).astype(np.intp), _fetch(scores, np.empty(shape, np.float32))
        return RemoteRows(logits, range(len(rows))) if self._remote else rows, largest

    def _attach(self, sequence: int) -> Pointer:
        """Freeing a chain reads the table, so each keeps that alive."""
        table = self._table
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        lib.llama_sampler_chain_add(chain, lib.llama_sampler_init(table, ffi.NULL))
        lib.llama_set_sampler(self._context.pointer, sequence, chain)
        return ffi.gc(chain, lambda chain: (lib.llama_sampler_free(chain), table))

    def _begin_graph(self, _: Pointer) -> None:
        self._tensors = None

    def _add_nodes(self, _: Pointer, memory: Pointer, graph: Pointer, data: Pointer) -> None:
        """Called for every output that a sequence might have, with a view of a padded copy of all logits."""
        if self._tensors is None:
            row = data.logits
            logits = row.view_src.src[0] if row.view_src else row  # a bare row, when llama.cpp counts the nodes
            ids = lib.ggml_top_k(memory, logits, self._count)
            scores = lib.ggml_get_rows(memory, lib.ggml_reshape_3d(memory, logits, 1, logits.ne[0], logits.ne[1]), ids)
            lib.ggml_set_output(ids)
            lib.ggml_set_output(scores)
            lib.ggml_build_forward_expand(graph, scores)
            self._tensors = logits, ids, scores
        data.logits = ffi.NULL


def _fetch[T: np.generic](tensor: Pointer, into: NDArray[T], offset: int = 0) -> NDArray[T]:
    lib.ggml_backend_tensor_get(tensor, ffi.from_buffer(into), offset, into.nbytes)
    return into
