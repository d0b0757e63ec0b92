"""Giving ggml's threads Pannier's kernels to run, in place of a graph's products, attention and row operations."""

from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import Graph
from pannier.engine.llama.library import ffi
from pannier.engine.llama.rewrite import Finder, Judge, Rewrite
from pannier.kernels import jobs
from pannier.kernels.compiling import Compiler
from pannier.kernels.jobs import Memory

_SAMPLED_BYTES = 61  # apart, for a description's key. Hashing all of it would take ten times as long as comparing it
_REMEMBERED_BYTES = 8 << 20


class _Remembered(NamedTuple):
    description: bytes
    rewrite: Rewrite

    @property
    def size(self) -> int:
        """The new nodes and their jobs take as many bytes as the description."""
        return 2 * len(self.description) + sum(t.seen.nbytes + t.cells.nbytes for t in self.rewrite.tiles.values())


class Rewriter:
    """Rewrites the graphs of one backend.

    llama.cpp builds a new graph whenever the size of the batch changes, which with drafts is nearly every step. So
    rewrites are remembered by all that they were made from.
    """

    def __init__(self, compiler: Compiler, judge: Judge, shared_bytes: int, find: Finder | None = None) -> None:
        self._compiler, self._judge, self._shared_bytes, self._find = compiler, judge, shared_bytes, find
        self._rewrites = LRUCache[tuple[bool, bytes], _Remembered](_REMEMBERED_BYTES, lambda each: each.size)
        self._latest: dict[Graph, tuple[Graph, Rewrite]] = {}  # a model that is partly elsewhere has several graphs
        self._memory = Memory(0, 0, 0, 0)

    def choose(self, graph: Graph, threads: int) -> Graph:
        """A graph with the same results but for rounding, for the inputs that this one has now."""
        if threads != self._memory.threads:
            self._allocate(threads)
        place = graph if graph.uid else ffi.NULL  # a worker's have no number, and are many
        latest = self._latest.get(place)
        if not (latest and graph.uid and latest[0].uid == graph.uid):
            latest = self._rewritten(graph, with_attention=True)
        if not all(sight.update(tiles) for sight, tiles in latest[1].tiles.items()):
            latest = self._rewritten(graph, with_attention=False)
        self._latest[place] = latest
        return latest[0]

    def forget(self) -> None:
        self._rewrites.clear()
        self._latest.clear()

    def _allocate(self, threads: int) -> None:
        """Only as much of it as is used is ever committed."""
        self._block = np.empty(jobs.whole_lines(1) + threads * jobs.SCRATCH_BYTES + self._shared_bytes, np.uint8)
        scratch = jobs.whole_lines(self._block.ctypes.data)
        self._memory = Memory(threads, scratch, scratch + threads * jobs.SCRATCH_BYTES, self._shared_bytes)
        self.forget()

    def _rewritten(self, graph: Graph, *, with_attention: bool) -> tuple[Graph, Rewrite]:
        description = (work := graphs.Work(graph)).description()
        found = self._rewrites.get(key := (with_attention, description[::_SAMPLED_BYTES]))
        if not (found and found.description == description):
            rewrite = Rewrite(work, self._compiler, self._judge, self._find, self._memory, with_attention)
            if (found := _Remembered(description, rewrite)).size <= _REMEMBERED_BYTES:
                self._rewrites[key] = found
        return graphs.with_nodes(graph, found.rewrite.nodes), found.rewrite
