"""Giving ggml's threads Pannier's kernels to run, in place of a graph's products, attention and GELU."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from cachetools import LRUCache

from pannier.engine.llama import graphs, operations
from pannier.engine.llama.graphs import Builder, Graph, Tensor
from pannier.engine.llama.library import ffi
from pannier.engine.llama.names import operation_named
from pannier.engine.llama.operations import Sight
from pannier.kernels import attention_jobs, gelu, instructions, jobs, product_jobs
from pannier.kernels.arithmetic import arithmetic
from pannier.kernels.attention import Heads
from pannier.kernels.compiling import Compiler
from pannier.kernels.direct_product import FEW_TOKENS
from pannier.kernels.jobs import Job, Memory
from pannier.kernels.product_jobs import Matrix
from pannier.kernels.tiling import Tiles
from pannier.kernels.weights import WeightType

type Subject = WeightType | Heads | Literal["GELU"]
# Whether to use the kernel for it, given whether the tokens are few.
type Judge = Callable[[Subject, bool], bool]
# Where to read a matrix: as it is, or packed.
type Finder = Callable[[Tensor, WeightType, Matrix], Matrix]

_PRODUCTS, _ATTENTION, _ACTIVATION = ("MUL_MAT", "MUL_MAT_ID"), "FLASH_ATTN_EXT", "UNARY"
_REMEMBERED_BYTES = 8 << 20


class Rewriter:
    """Rewrites the graphs of one backend.

    llama.cpp builds a new graph whenever the size of the batch changes, which with drafts is nearly every step. So
    rewrites are remembered by all that they were made from.
    """

    def __init__(self, compiler: Compiler, judge: Judge, shared_bytes: int, find: Finder | None = None) -> None:
        self._compiler, self._judge, self._shared_bytes, self._find = compiler, judge, shared_bytes, find
        self._operations = {operation_named(name) for name in (*_PRODUCTS, _ATTENTION, _ACTIVATION)}
        self._rewrites = LRUCache[tuple[bool, bytes], _Rewrite](_REMEMBERED_BYTES, lambda each: each.size)
        self._latest: dict[Graph, tuple[Graph, _Rewrite]] = {}  # a model that is partly elsewhere has several graphs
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

    def _rewritten(self, graph: Graph, *, with_attention: bool) -> tuple[Graph, _Rewrite]:
        nodes = graphs.nodes_of(graph)
        candidates = [node for node in nodes if node.op in self._operations and node.flags & graphs.COMPUTED]
        tensors = [each for node in candidates for each in (node, *ffi.unpack(node.src, 6)) if each]
        described = b"".join([ffi.buffer(graph.nodes, 8 * len(nodes)), *map(ffi.buffer, tensors)])
        if not (rewrite := self._rewrites.get(key := (with_attention, described))):
            rewrite = _Rewrite(self._compiler, self._judge, self._find, self._memory, with_attention)
            chosen = set(candidates)
            for node in nodes:
                if node in chosen:
                    rewrite.add(node)
                else:
                    rewrite.nodes.append(node)
            rewrite.size += 3 * len(described)  # the new nodes and their jobs take twice as much again
            if rewrite.size <= _REMEMBERED_BYTES:
                self._rewrites[key] = rewrite
        return graphs.with_nodes(graph, rewrite.nodes), rewrite


class _Rewrite:
    """The nodes that run in place of a graph's, and all that they point to."""

    def __init__(
        self, compiler: Compiler, judge: Judge, find: Finder | None, memory: Memory, with_attention: bool
    ) -> None:
        self._compiler, self._judge, self._find = compiler, judge, find
        self._memory, self._with_attention = memory, with_attention
        self._instructions = instructions.of_this_processor()
        self._dispatcher = compiler.address(jobs.dispatcher, self._instructions[0])
        self._builder, self._jobs = Builder(), list[Job]()
        self._rounded: object = None  # the inputs that the shared memory holds: queries, keys and values share theirs
        self.nodes: list[Tensor] = []
        self.tiles: dict[Sight, Tiles] = {}
        self.size = 0  # in bytes

    def add(self, node: Tensor) -> None:
        if 0 in node.ne:  # as in a part of a prompt that has no outputs
            return
        if node.op == operation_named(_ATTENTION):
            made = self._attention(node)
        elif node.op == operation_named(_ACTIVATION):
            made = self._activation(node)
        else:
            made = self._product(node)
        self._jobs += made
        self.nodes += [self._builder.call(self._dispatcher, job.address) for job in made] or [node]

    def _product(self, node: Tensor) -> list[Job]:
        if not (found := operations.product(node)):
            return []
        kind, matrix, batch, outputs = found
        how = arithmetic(kind, self._instructions[0])
        if not (product_jobs.suits(how, matrix) and self._judge(kind, product_jobs.has_few_tokens(how, matrix, batch))):
            return []
        if self._find:
            matrix = self._find(node.src[0], kind, matrix)
        made = product_jobs.jobs(self._compiler, self._memory, how, matrix, batch, outputs)
        before, self._rounded = self._rounded, (node.src[1], made[0].call) if len(made) == 2 else None
        return made[1:] if before and before == self._rounded else made

    def _activation(self, node: Tensor) -> list[Job]:
        if not ((found := operations.activation(node)) and self._judge(gelu.GELU, False)):
            return []
        job = gelu.job(self._compiler, self._memory, self._instructions[0], found)
        return [job] if job else []

    def _attention(self, node: Tensor) -> list[Job]:
        if not (self._with_attention and (found := operations.attention(node))):
            return []
        layer, sight = found
        suited = attention_jobs.best_for(layer.heads, self._instructions)
        if not (suited and self._judge(layer.heads, layer.tokens <= FEW_TOKENS)):
            return []
        if sight not in self.tiles:
            self.tiles[sight] = tiles = sight.new_tiles()
            self.size += tiles.seen.nbytes + tiles.cells.nbytes
        self._rounded = None
        job = attention_jobs.job(self._compiler, self._memory, suited, layer, self.tiles[sight])
        return [job] if job else []
