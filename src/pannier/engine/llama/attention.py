"""Attention for small batches on the CPU, as matrix products.

Below 64 tokens, ggml's attention walks the cache once for every token and query head. Drafts, short turns and answers
that share a document all pay for that. Here each such node becomes a few of ggml's other operations: gather the cells
that the batch sees, and multiply them by all the queries of a key-value head at once.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pannier.engine.llama import graphs
from pannier.engine.llama.folding import Fold, fold
from pannier.engine.llama.graphs import F16, F32, I32, Builder, Graph, Tensor, Workspace
from pannier.engine.llama.library import ffi, lib
from pannier.engine.llama.names import operation_named
from pannier.planner.plan import MIB

_PASS_BYTES = 4 * MIB  # heads are taken a few at a time, so that what is gathered stays in the processor's cache


class _Sight(NamedTuple):
    """What a kind of layer sees. Sliding windows, for one, have a mask of their own."""

    rows: Tensor
    mask: Tensor
    group: int

    def fold(self, threads: int) -> Fold | None:
        rows = graphs.contents(self.rows, np.int32)[0, 0]
        mask = graphs.contents(self.mask, np.uint16)[:, 0]
        return fold(rows, mask == 0, self.group, threads)


class _Layer(NamedTuple):
    """One node of attention, with the axes of its tensors."""

    result: Tensor  # width, head, token, slice
    queries: Tensor  # width, token, head, slice
    keys: Tensor  # width, cell, head
    values: Tensor
    scale: float
    sight: _Sight


@dataclass(slots=True)
class _Rewrite:
    """One of llama.cpp's graphs, and what last ran in its place."""

    uid: int
    nodes: list[Tensor]
    layers: dict[Tensor, _Layer]
    folds: dict[_Sight, Fold] = field(default_factory=dict)  # the new graph reads these arrays
    builder: Builder | None = None
    graph: Graph | None = None


class Attention:
    """Rewrites the graphs of one context, and keeps each rewrite while llama.cpp runs the same graph."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._rewrites: dict[Graph, _Rewrite] = {}  # a model that is partly on other devices has several

    def choose(self, graph: Graph, threads: int) -> Graph:
        """A graph with the same results, for the inputs that this one has now."""
        rewrite = self._rewrites.get(graph)
        if not rewrite or rewrite.uid != graph.uid:
            nodes = graphs.nodes_of(graph)
            attention = operation_named("FLASH_ATTN_EXT")
            layers = {node: layer for node in nodes if node.op == attention and (layer := _layer(node))}
            rewrite = self._rewrites[graph] = _Rewrite(graph.uid, nodes, layers)
        sights = {layer.sight for layer in rewrite.layers.values()}
        folds = {sight: folded for sight in sights if (folded := sight.fold(threads))}
        if not folds:
            return graph
        if rewrite.graph and _sizes(folds) == _sizes(rewrite.folds):
            for sight, (cells, mask) in folds.items():
                rewrite.folds[sight].cells[:], rewrite.folds[sight].mask[:] = cells, mask
            return rewrite.graph
        rewrite.folds = folds
        builder = rewrite.builder = Builder()
        nodes = []
        for node in rewrite.nodes:
            layer = rewrite.layers.get(node)
            products = layer and layer.sight in folds and self._products(builder, layer, folds[layer.sight])
            nodes += products or [node]
        rewrite.graph = graphs.with_nodes(graph, nodes)
        return rewrite.graph

    def _products(self, builder: Builder, layer: _Layer, folded: Fold) -> list[Tensor]:
        """The nodes that do a layer's attention, or none if the workspace is too small for them."""
        tensor, node = builder.tensor, builder.node
        (tokens, cells), group = folded.mask.shape, layer.sight.group
        key_width, value_width, kv_heads = layer.keys.ne[0], layer.values.ne[0], layer.keys.ne[2]
        heads, rows = kv_heads * group, tokens * group

        # Per key-value head: what is gathered, the values turned on their side, and the scores.
        per_head = 2 * cells * max(key_width, value_width), 4 * cells * value_width, 4 * cells * rows
        at_once = max(1, min(kv_heads, _PASS_BYTES // sum(per_head)))
        sizes = 4 * key_width * tokens * heads, 4 * value_width * tokens * heads, *(at_once * each for each in per_head)
        addresses = self._workspace.divide(*sizes)
        if not addresses:
            return []
        queries, results, gathered, turned, scores = addresses

        def gather(cache: Tensor, first: int, count: int) -> Tensor:
            # As pairs of halves, since rows of halves would be widened to floats.
            pairs = (cache.ne[0] // 2, cache.ne[1], count)
            source = tensor(I32, cache.data + first * cache.nb[2], pairs, (4, cache.nb[1], cache.nb[2]))
            return node("get_rows", gathered, source, tensor(I32, folded.cells.ctypes.data, (cells, count), (4, 0)))

        by_head = key_width, tokens, heads
        source = tensor(F32, layer.queries.data, by_head, tuple(layer.queries.nb)[:3])
        nodes = [node("cpy", queries, source, tensor(F32, queries, by_head))]
        for first in range(0, kv_heads, at_once):
            count = min(at_once, kv_heads - first)
            keys = tensor(F16, gathered, (key_width, cells, count))
            asking = tensor(F32, queries + 4 * key_width * rows * first, (key_width, rows, count))
            weights = tensor(F32, scores, (cells, tokens, group * count))
            mask = tensor(F32, folded.mask.ctypes.data, (cells, tokens))
            sideways = cells, value_width, count
            values = tensor(F16, gathered, sideways, (2 * value_width, 2, 2 * value_width * cells))
            answers = results + 4 * value_width * rows * first
            nodes += [
                gather(layer.keys, first, count),
                node("mul_mat", scores, keys, asking),
                node("soft_max_ext", scores, weights, mask, layer.scale, 0.0),
                gather(layer.values, first, count),
                node("cpy", turned, values, tensor(F32, turned, sideways)),
                node("mul_mat", answers, tensor(F32, turned, sideways), tensor(F32, scores, (cells, rows, count))),
            ]
        by_token = value_width, heads, tokens
        source = tensor(F32, results, by_token, (4, 4 * value_width * tokens, 4 * value_width))
        return [*nodes, node("cpy", layer.result.data, source, tensor(F32, layer.result.data, by_token))]


def _sizes(folds: dict[_Sight, Fold]) -> dict[_Sight, int]:
    return {sight: len(folded.cells) for sight, folded in folds.items()}


def _layer(result: Tensor) -> _Layer | None:
    """Only plain attention over a cache of halves. Sinks, biases, caps and computed masks are left to ggml."""
    scale, bias, cap = ffi.unpack(ffi.cast("float *", result.op_params), 3)
    queries, keys, values, mask, sinks, rows = ffi.unpack(result.src, 6)
    if not result.flags & graphs.COMPUTED or bias or cap or sinks or not rows:
        return None
    _, tokens, heads, slices = queries.ne
    plain = (
        (queries.type, keys.type, values.type) == (F32, F16, F16)
        and mask.op == rows.op == lib.GGML_OP_NONE
        and list(mask.ne)[1:] == [tokens, 1, slices]
        and keys.ne[2] == values.ne[2]
        and keys.ne[0] % 2 == values.ne[0] % 2 == 0
        and (slices == 1 or queries.nb[3] == tokens * queries.nb[1])
    )
    return _Layer(result, queries, keys, values, scale, _Sight(rows, mask, heads // keys.ne[2])) if plain else None
