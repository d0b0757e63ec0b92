"""Contexts that read passages side by side.

Threads that share a small model's batch wait for each other at every operation. With a batch each, they never do.
"""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import llama_cpp
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pannier.engine import graphs, loading
from pannier.engine.batch import Batch, Run
from pannier.engine.context import Context, check
from pannier.engine.products import Products
from pannier.planner.plan import HOST, MIB
from pannier.planner.reserves import WORKSPACE_BYTES

Rows = NDArray[np.float32]

LANE_TOKENS = 512  # a longer passage has the main context, and all threads, to itself
_MOST_LANES = 8
_PRODUCT_BYTES = 6 * MIB


class Lane:
    def __init__(self, context: Context, width: int, rewrite: bool) -> None:
        self._context, self._width = context, width
        self._memory = llama_cpp.llama_get_memory(context.pointer)
        self._batch = Batch(context.shape.batch_tokens)
        self._products = Products(graphs.Workspace(_PRODUCT_BYTES))
        self._detour = graphs.Detour(graphs.cpu_backend(context.pointer)) if rewrite else None

    def read(self, runs: list[Run], embeddings: Rows | None, threads: int) -> Rows:
        """Read each run as a sequence of its own, and return their pooled rows."""
        pointer = self._context.pointer
        llama_cpp.llama_set_n_threads(pointer, threads, threads)
        self._batch.fill(runs)
        batch = self._batch.native if embeddings is None else self._batch.with_embeddings(embeddings)
        _, position, _, _ = runs[0]
        if self._memory and position == 0:
            llama_cpp.llama_memory_clear(self._memory, False)
        with self._detour.taken(self._products.choose, threads) if self._detour else nullcontext():
            check(llama_cpp.llama_decode(pointer, batch))
        pooled = (llama_cpp.llama_get_embeddings_seq(pointer, sequence) for sequence in range(len(runs)))
        data = b"".join(ctypes.string_at(row, 4 * self._width) for row in pooled)
        return np.frombuffer(data, np.float32).reshape(len(runs), self._width)


class Lanes:
    """The main context, and on the CPU as many small ones as there are threads for and the workspace holds."""

    def __init__(self, context: Context, width: int) -> None:
        self.on_host = set(loading.allocated(context.pointer)) == {HOST}
        self._context = context
        rewrite = self.on_host and graphs.REWRITES_APPLY
        self._main = Lane(context, width, rewrite)
        self._idle = [self._main]
        self._pool = ThreadPoolExecutor(_MOST_LANES)
        shape, spent = context.shape, _PRODUCT_BYTES
        tokens = min(LANE_TOKENS, shape.batch_tokens)
        small = replace(shape, pool_tokens=LANE_TOKENS, batch_tokens=tokens, max_outputs=tokens)
        while self.on_host and len(self._idle) < min(context.threads, _MOST_LANES):
            sibling = context.sibling(small)
            _, cache, compute = loading.allocated(sibling.pointer)[HOST]
            spent += cache + compute + 4 * width * tokens + _PRODUCT_BYTES
            if spent > WORKSPACE_BYTES:
                llama_cpp.llama_free(sibling.pointer)
                break
            self._idle.append(Lane(sibling, width, rewrite))
        self._opened = len(self._idle)

    @property
    def count(self) -> int:
        """How many to use, with the threads that the model has now. All get the same number."""
        threads = self._context.threads
        return max(range(1, min(self._opened, threads) + 1), key=lambda count: (threads // count * count, count))

    def read_alone(self, runs: list[Run], embeddings: Rows | None) -> Rows:
        """Only while no lane is busy."""
        return self._main.read(runs, embeddings, self._context.threads)

    def start(self, runs: list[Run], embeddings: Rows | None) -> Future[Rows]:
        lane, threads = self._idle.pop(), self._context.threads // self.count

        def read() -> Rows:
            rows = lane.read(runs, embeddings, threads)
            self._idle.append(lane)
            return rows

        return self._pool.submit(read)
