"""A llama.cpp context: runs the scheduler's batches and does its actions on the KV cache."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pannier.engine.llama import loading
from pannier.engine.llama.acceleration import Acceleration
from pannier.engine.llama.batch import Batch, Rows, Run
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.model import Model
from pannier.engine.schedule.actions import Checkpoint
from pannier.engine.schedule.scheduler import Chunk
from pannier.errors import RunnerError
from pannier.planner.plan import MIB, ContextShape

_WHOLE = 0
_NO_MEMORY = -2
LANE_WORKSPACE_BYTES = 6 * MIB  # the rest of an embedder's share goes to more lanes
State = bytes | memoryview
Pooling = Literal["mean", "first", "last", "rank"]


class Context:
    """One KV pool over a model's weights, with the memory to run a batch. One thread at a time may use it."""

    def __init__(
        self,
        model: Model,
        shape: ContextShape,
        threads: int,
        adapters: Sequence[str],
        workspace_bytes: int,
        head_of: Pointer | None = None,
    ) -> None:
        self.model, self._head_of = model, head_of
        self.window, self.recurrent = model.window, model.recurrent
        self.can_rewind = not (self.recurrent or self.window)
        self.threads = threads
        self.workspace_bytes = workspace_bytes
        self._adapters = [_load_adapter(model, path) for path in adapters]
        self._open(shape)

    @property
    def batch_tokens(self) -> int:
        """The most that one batch holds. llama.cpp may have lowered the shape's figure."""
        return int(lib.llama_n_ubatch(self.pointer))

    @property
    def causal(self) -> bool:
        """Whether an input can be prefilled in chunks."""
        return bool(self._memory and lib.llama_get_causal_attn(self.pointer))

    @property
    def can_roll_back(self) -> bool:
        """Whether it keeps earlier recurrent states, which only some architectures can."""
        return bool(lib.llama_n_rs_seq(self.pointer))

    @property
    def pooling(self) -> Pooling:
        """How an embedding model makes one row of a sequence's tokens."""
        kinds: dict[int, Pooling] = {
            lib.LLAMA_POOLING_TYPE_MEAN: "mean",
            lib.LLAMA_POOLING_TYPE_CLS: "first",
            lib.LLAMA_POOLING_TYPE_RANK: "rank",
        }
        return kinds.get(lib.llama_pooling_type(self.pointer), "last")

    def sibling(self, shape: ContextShape) -> Context:
        """Another context over the same weights and adapters."""
        other = copy.copy(self)
        other._open(shape)
        return other

    def close(self) -> None:
        loading.free_context(self.pointer)

    def resize(self, shape: ContextShape, workspace_bytes: int, while_empty: Callable[[], None] | None = None) -> None:
        """Move to a larger pool. The state of the whole context, unlike a sequence's, keeps its cells shared."""
        state = _buffer(lib.llama_state_get_size(self.pointer))
        size = lib.llama_state_get_data(self.pointer, ffi.from_buffer(state), len(state))
        self.close()
        self.workspace_bytes = workspace_bytes
        self._open(shape)
        if while_empty:
            while_empty()
        if not lib.llama_state_set_data(self.pointer, ffi.from_buffer(state), size):
            raise RunnerError("the cache could not be moved to a larger pool")

    def use_threads(self, count: int) -> None:
        self.threads = self._acceleration.threads = count
        lib.llama_set_n_threads(self.pointer, count, count)

    def pack_weights(self) -> bool:
        """Pack some of the matrices that batches have used, and say whether there were any left."""
        return bool(self.model.packed and self.model.packed.pack_some(self.threads))

    def decode(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        """Run a batch of prefills and decodes. The rows, in the chunks' order, are llama.cpp's own until the next."""
        return self.logits([(each.cells, each.position, each.sequence.slot, each.outputs) for each in chunks])

    def logits(self, runs: list[Run]) -> NDArray[np.float32]:
        self.process(runs)
        return self.output_rows()

    def output_rows(self) -> NDArray[np.float32]:
        """Wait for the batch that `process` began."""
        shape = self._batch.outputs, self.model.vocabulary_size
        if not shape[0]:
            lib.llama_synchronize(self.pointer)
            return np.empty(shape, np.float32)
        return np.ndarray(shape, np.float32, ffi.buffer(lib.llama_get_logits(self.pointer), 4 * shape[0] * shape[1]))

    def pooled(self, runs: list[Run], embeddings: NDArray[np.float32] | None, width: int) -> NDArray[np.float32]:
        """Prefill run n as sequence n, and return a row for each. A batch from position 0 forgets the last one."""
        _, position, _, _ = runs[0]
        if self._memory and position == 0:
            lib.llama_memory_clear(self._memory, False)
        self.process(runs, embeddings)
        rows = (ffi.buffer(lib.llama_get_embeddings_seq(self.pointer, slot), 4 * width) for slot in range(len(runs)))
        return np.frombuffer(b"".join(rows), np.float32).reshape(len(runs), width)

    def copy(self, source: int, slot: int) -> None:
        lib.llama_memory_seq_cp(self._memory, source, slot, -1, -1)

    def cut(self, slot: int, position: int, checkpoint: Checkpoint | None = None) -> None:
        if checkpoint:
            self.load(slot, checkpoint.state, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
        if not lib.llama_memory_seq_rm(self._memory, slot, position, -1):
            raise RunnerError(f"the cache could not be wound back to position {position}")

    def mark(self, slot: int, checkpoint: Checkpoint) -> None:
        checkpoint.state = self.save(slot, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def state_size(self, slot: int, flags: int = _WHOLE) -> int:
        return int(lib.llama_state_seq_get_size_ext(self.pointer, slot, flags))

    def save(self, slot: int, flags: int = _WHOLE, into: memoryview | None = None) -> memoryview:
        state = into or _buffer(self.state_size(slot, flags))
        return state[: lib.llama_state_seq_get_data_ext(self.pointer, ffi.from_buffer(state), len(state), slot, flags)]

    def load(self, slot: int, state: State, flags: int = _WHOLE) -> None:
        if not lib.llama_state_seq_set_data_ext(self.pointer, ffi.from_buffer(state), len(state), slot, flags):
            raise RunnerError("a saved part of the cache could not be loaded")

    def process(self, runs: list[Run], embeddings: Rows | None = None, states: Rows | None = None) -> None:
        """Begin a batch. A device may still be working on it when this returns."""
        self._batch.fill(runs, embeddings, states)
        check(lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch.pointer))

    def _open(self, shape: ContextShape) -> None:
        self.shape = shape
        if loading.is_pooling(self.model):
            self._acceleration = Acceleration(self.threads, min(self.workspace_bytes, LANE_WORKSPACE_BYTES))
        else:
            self._acceleration = Acceleration(self.threads, self.workspace_bytes, self.model.packed)
        with self._acceleration.of_next_backend():
            self.pointer = loading.new_context(self.model, shape, self.threads, self._head_of)
        self._batch = Batch(self.pointer)
        self._memory = lib.llama_get_memory(self.pointer)
        if count := len(self._adapters):
            lib.llama_set_adapters_lora(self.pointer, self._adapters, count, [1.0] * count)


def check(status: int) -> None:
    """Raise if a batch failed. The runner then dies, since the cache no longer is what the scheduler believes."""
    if status == _NO_MEMORY:
        raise loading.AllocationError(None)
    if status:
        raise RunnerError(f"llama.cpp failed to run a batch (status {status})")


def _load_adapter(model: Model, path: str) -> Pointer:
    if not (adapter := lib.llama_adapter_lora_init(model.pointer, os.fsencode(path))):
        raise RunnerError("llama.cpp cannot load the adapter; create the model from the base that it was trained on")
    return adapter


def _buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, not zeroed first
