"""Contexts that read passages side by side.

Threads that share a small model's batch wait for each other at every operation. With a batch each, they never do.
"""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor

import llama_cpp
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pannier.engine.llama import loading
from pannier.engine.llama.batch import Batch, Run
from pannier.engine.llama.context import LANE_WORKSPACE_BYTES, Context, check
from pannier.planner.plan import HOST

Rows = NDArray[np.float32]

LANE_TOKENS = 512  # a longer passage has the main context, and all threads, to itself
_MOST_LANES = 8


class Lane:
    def __init__(self, context: Context, width: int) -> None:
        self._context, self._width = context, width
        self._memory = llama_cpp.llama_get_memory(context.pointer)
        self._batch = Batch(context.shape.batch_tokens)

    def read(self, runs: list[Run], embeddings: Rows | None, threads: int) -> Rows:
        """Read each run as a sequence of its own, and return their pooled rows."""
        pointer = self._context.pointer
        self._context.use_threads(threads)
        self._batch.fill(runs)
        batch = self._batch.native if embeddings is None else self._batch.with_embeddings(embeddings)
        _, position, _, _ = runs[0]
        if self._memory and position == 0:
            llama_cpp.llama_memory_clear(self._memory, False)
        with self._context.rewriting(batch.n_tokens):
            check(llama_cpp.llama_decode(pointer, batch))
        pooled = (llama_cpp.llama_get_embeddings_seq(pointer, sequence) for sequence in range(len(runs)))
        data = b"".join(ctypes.string_at(row, 4 * self._width) for row in pooled)
        return np.frombuffer(data, np.float32).reshape(len(runs), self._width)


class Lanes:
    """The main context, and on the CPU as many small ones as there are threads for and the workspace holds."""

    def __init__(self, context: Context, width: int) -> None:
        self.threads = context.threads  # for all lanes together
        self._main = Lane(context, width)
        self._idle = [self._main]
        self._pool = ThreadPoolExecutor(_MOST_LANES)
        shape, spent = context.shape, LANE_WORKSPACE_BYTES
        tokens = min(LANE_TOKENS, shape.batch_tokens)
        small = replace(shape, pool_tokens=LANE_TOKENS, batch_tokens=tokens, max_outputs=tokens)
        while context.on_host and len(self._idle) < min(context.threads, _MOST_LANES):
            sibling = context.sibling(small)
            _, cache, compute = loading.allocated(sibling.pointer)[HOST]
            spent += cache + compute + 4 * width * tokens + LANE_WORKSPACE_BYTES
            if spent > context.workspace_bytes:
                llama_cpp.llama_free(sibling.pointer)
                break
            self._idle.append(Lane(sibling, width))
        self._opened = len(self._idle)

    @property
    def count(self) -> int:
        """How many to use, with the threads that the model has now. All get the same number."""
        threads = self.threads
        return max(range(1, min(self._opened, threads) + 1), key=lambda count: (threads // count * count, count))

    def read_alone(self, runs: list[Run], embeddings: Rows | None) -> Rows:
        """Only while no lane is busy."""
        return self._main.read(runs, embeddings, self.threads)

    def start(self, runs: list[Run], embeddings: Rows | None) -> Future[Rows]:
        lane, threads = self._idle.pop(), self.threads // self.count

        def read() -> Rows:
            rows = lane.read(runs, embeddings, threads)
            self._idle.append(lane)
            return rows

        return self._pool.submit(read)
