"""A llama.cpp context: runs the scheduler's batches and does its actions."""

import copy
import ctypes
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import llama_cpp
import numpy as np

from pannier.engine.generate.ranking import Logits
from pannier.engine.llama import graphs, loading
from pannier.engine.llama.attention import Attention
from pannier.engine.llama.batch import Batch
from pannier.engine.llama.folding import TILED_TOKENS
from pannier.engine.llama.products import Products
from pannier.engine.schedule.actions import Checkpoint
from pannier.engine.schedule.scheduler import Chunk
from pannier.errors import RunnerError
from pannier.planner.plan import HOST, MIB, ContextShape

_WHOLE, _PARTIAL = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_NO_MEMORY = -2
LANE_WORKSPACE_BYTES = 6 * MIB  # the rest of an embedder's share goes to more lanes
State = bytes | memoryview


class Context:
    def __init__(
        self,
        model: llama_cpp.llama_model_p,
        shape: ContextShape,
        threads: int,
        adapters: Sequence[str],
        workspace_bytes: int,
    ) -> None:
        self.model = model
        self.window = llama_cpp.llama_model_n_swa(model)
        self.recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self.can_rewind = not (self.recurrent or self.window)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.threads = threads
        self.workspace_bytes = workspace_bytes
        self._adapters = [_load_adapter(model, path) for path in adapters]
        self._open(shape)

    def sibling(self, shape: ContextShape) -> "Context":
        """Another context over the same weights and adapters."""
        other = copy.copy(self)
        other._open(shape)
        return other

    def resize(self, shape: ContextShape, workspace_bytes: int) -> None:
        """Move to a larger pool. The state of the whole context, unlike a sequence's, keeps its cells shared."""
        state = _buffer(llama_cpp.llama_state_get_size(self.pointer))
        size = llama_cpp.llama_state_get_data(self.pointer, _bytes(state), len(state))
        llama_cpp.llama_free(self.pointer)
        self.workspace_bytes = workspace_bytes
        self._open(shape)
        if not llama_cpp.llama_state_set_data(self.pointer, _bytes(state), size):
            raise RunnerError("the cache could not be moved to a larger pool")

    def use_threads(self, count: int) -> None:
        self.threads = count
        llama_cpp.llama_set_n_threads(self.pointer, count, count)

    def decode(self, chunks: list[Chunk]) -> Logits:
        """Run a batch. The rows, in the chunks' order, are llama.cpp's own until the next one."""
        outputs = self._batch.fill([(each.cells, each.position, each.sequence.slot, each.outputs) for each in chunks])
        with self.rewriting(self._batch.native.n_tokens):
            check(llama_cpp.llama_decode(self.pointer, self._batch.native))
        if not outputs:
            llama_cpp.llama_synchronize(self.pointer)
            return np.empty((0, self._vocabulary_size), np.float32)
        floats = ctypes.c_float * (outputs * self._vocabulary_size)
        rows = floats.from_address(ctypes.addressof(llama_cpp.llama_get_logits(self.pointer).contents))
        return np.ndarray((outputs, self._vocabulary_size), np.float32, rows)

    def rewriting(self, tokens: int) -> AbstractContextManager[None]:
        """For the time of one batch of this size, give the CPU quicker graphs with the same results."""
        if not self._detour or tokens == 1:
            return nullcontext()
        small = tokens < TILED_TOKENS and self._memory
        return self._detour.taken((self._attention if small else self.products).choose, self.threads)

    def copy(self, source: int, slot: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, slot, -1, -1)

    def cut(self, slot: int, position: int, checkpoint: Checkpoint | None = None) -> None:
        if checkpoint:
            self.load(slot, checkpoint.state, _PARTIAL)
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1):
            raise RunnerError(f"the cache could not be wound back to position {position}")

    def mark(self, slot: int, checkpoint: Checkpoint) -> None:
        checkpoint.state = self.save(slot, _PARTIAL)

    def state_size(self, slot: int, flags: int = _WHOLE) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.pointer, slot, flags))

    def save(self, slot: int, flags: int = _WHOLE, into: memoryview | None = None) -> memoryview:
        state = into or _buffer(self.state_size(slot, flags))
        return state[: llama_cpp.llama_state_seq_get_data_ext(self.pointer, _bytes(state), len(state), slot, flags)]

    def load(self, slot: int, state: State, flags: int = _WHOLE) -> None:
        if not llama_cpp.llama_state_seq_set_data_ext(self.pointer, _bytes(state), len(state), slot, flags):
            raise RunnerError("a saved part of the cache could not be loaded")

    def _open(self, shape: ContextShape) -> None:
        self.shape = shape
        self._batch = Batch(shape.batch_tokens)
        with graphs.new_backends() as backends:
            self.pointer = loading.new_context(self.model, shape, self.threads)
        self._memory: llama_cpp.llama_memory_t = llama_cpp.llama_get_memory(self.pointer)
        self.on_host = set(loading.allocated(self.pointer)) == {HOST}
        size = self.workspace_bytes
        workspace = graphs.Workspace(min(size, LANE_WORKSPACE_BYTES) if loading.is_pooling(self.model) else size)
        self._attention, self.products = Attention(workspace), Products(workspace)
        self._detour = graphs.Detour(backends[0]) if graphs.REWRITES_APPLY and size else None
        if count := len(self._adapters):
            adapters = (ctypes.c_void_p * count)(*self._adapters)
            pointers = ctypes.cast(adapters, ctypes.POINTER(llama_cpp.llama_adapter_lora_p_ctypes))
            llama_cpp.llama_set_adapters_lora(self.pointer, pointers, count, (ctypes.c_float * count)(*[1.0] * count))


def check(status: int) -> None:
    """Raise if a batch failed. The runner then dies, since the cache no longer is what the scheduler believes."""
    if status == _NO_MEMORY:
        raise loading.AllocationError(None)
    if status:
        raise RunnerError(f"llama.cpp failed to run a batch (status {status})")


def _load_adapter(model: llama_cpp.llama_model_p, path: str) -> int:
    adapter = llama_cpp.llama_adapter_lora_init(model, os.fsencode(path))
    if not adapter:
        raise RunnerError("llama.cpp cannot load the adapter; create the model from the base that it was trained on")
    return ctypes.cast(adapter, ctypes.c_void_p).value or 0


def _buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, not zeroed first


def _bytes(state: State) -> Any:
    return np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
