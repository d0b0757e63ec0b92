"""Contexts that prefill passages side by side.

Threads that share a small model's batch wait for each other at every operation. With a batch each, they never do.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pannier.engine.llama import loading
from pannier.engine.llama.batch import Run
from pannier.engine.llama.context import LANE_WORKSPACE_BYTES, Context
from pannier.planner.plan import HOST

Rows = NDArray[np.float32]

LANE_TOKENS = 512  # a longer passage has the main context, and all threads, to itself
_MOST_LANES = 8


class Lanes:
    """The main context, and on the CPU as many small ones as there are threads for and the workspace holds."""

    def __init__(self, context: Context, width: int) -> None:
        self.threads = context.threads  # for all lanes together
        self._main, self._width = context, width
        self._idle = [context]
        self._pool = ThreadPoolExecutor(_MOST_LANES)
        shape, spent = context.shape, LANE_WORKSPACE_BYTES
        tokens = min(LANE_TOKENS, shape.batch_tokens)
        small = replace(shape, pool_tokens=LANE_TOKENS, batch_tokens=tokens, max_outputs=tokens)
        while context.model.on_host and len(self._idle) < min(context.threads, _MOST_LANES):
            sibling = context.sibling(small)
            _, cache, compute = loading.allocated(sibling.pointer)[HOST]
            spent += cache + compute + 4 * width * tokens + LANE_WORKSPACE_BYTES
            if spent > context.workspace_bytes:
                sibling.close()
                break
            self._idle.append(sibling)
        self._opened = len(self._idle)

    @property
    def count(self) -> int:
        """How many to use, with the threads that the model has now. All get the same number."""
        threads = self.threads
        return max(range(1, min(self._opened, threads) + 1), key=lambda count: (threads // count * count, count))

    def prefill_alone(self, runs: list[Run], embeddings: Rows | None) -> Rows:
        """Only while no lane is busy."""
        self._main.use_threads(self.threads)
        return self._main.pooled(runs, embeddings, self._width)

    def start(self, runs: list[Run], embeddings: Rows | None) -> Future[Rows]:
        lane = self._idle.pop()
        lane.use_threads(self.threads // self.count)

        def prefill() -> Rows:
            rows = lane.pooled(runs, embeddings, self._width)
            self._idle.append(lane)
            return rows

        return self._pool.submit(prefill)
