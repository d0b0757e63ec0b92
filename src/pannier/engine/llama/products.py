"""Large products on the CPU, with both factors in F16, as on a GPU.

ggml has a kernel for each pairing of types. The one for two F16 factors can be so much quicker that converting the
weights for every batch pays. That depends on the type, the processor and the compiler, so it is timed.
"""

import functools
import math
import time
from collections.abc import Callable

import numpy as np

from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import F16, F32, I32, Builder, Graph, Tensor, Workspace
from pannier.engine.llama.library import lib, text
from pannier.engine.llama.names import operation_named
from pannier.planner.plan import MIB

# K-quants and their kin have tiled kernels that are quicker as they are.
TYPES = ("f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "mxfp4")

_QUANTISED_TOKENS = 96  # fewer do not make up for converting the weights
_LEAST_WORK = 10_000_000  # multiplications for each thread; less does not make up for the rewriting
_MIN_SPEED_UP = 1.1
_SLAB_ITEMS = 1 << 18  # converted at a time for each thread, so that they stay in the processor's cache
_ROW_NUMBERS = np.arange(4096, dtype=np.int32)
# Inputs are divided by this first. F16 then has the range of the Q8_0 that ggml would round them to, and finer steps.
_HEADROOM = 128.0


class Products:
    """Rewrites the products of one context. `is_quicker` judges a type of weights, in place of the timing."""

    def __init__(self, workspace: Workspace, is_quicker: Callable[[int], bool] | None = None) -> None:
        self._workspace, self._is_quicker = workspace, is_quicker

    def choose(self, graph: Graph, threads: int) -> Graph:
        """A graph with the same results, but for rounding. It is valid until the next call."""
        rewriting = self._rewriting = _Rewriting(self._workspace, threads)
        product, is_quicker = operation_named("MUL_MAT"), self._is_quicker or pays
        nodes = []
        for node in graphs.nodes_of(graph):
            worthwhile = node.op == product and _is_suitable(node, threads) and is_quicker(node.src[0].type)
            nodes += (worthwhile and rewriting.nodes(node)) or [node]
        return graphs.with_nodes(graph, nodes)


def _is_suitable(product: Tensor, threads: int) -> bool:
    weights, inputs = product.src[0], product.src[1]
    return bool(
        weights.ne[0] * weights.ne[1] * inputs.ne[1] >= _LEAST_WORK * threads
        and product.flags & graphs.COMPUTED
        and not (any(product.op_params) or product.src[2])
        and (weights.type == F16 or inputs.ne[1] >= _QUANTISED_TOKENS)
        and text(lib.ggml_type_name(weights.type)) in TYPES
        and (inputs.type, inputs.nb[0], inputs.nb[1], inputs.ne[2], inputs.ne[3]) == (F32, 4, 4 * inputs.ne[0], 1, 1)
        and weights.nb[1] == lib.ggml_row_size(weights.type, weights.ne[0])
        and (not weights.buffer or lib.ggml_backend_buffer_is_host(weights.buffer))  # and so not repacked
    )


class _Rewriting:
    """The products of one graph, in the order in which they run."""

    def __init__(self, workspace: Workspace, threads: int) -> None:
        self._workspace, self._threads = workspace, threads
        self._builder = Builder()
        self._narrowed: Tensor | None = None  # the inputs in the workspace: queries, keys and values share them

    def nodes(self, product: Tensor) -> list[Tensor]:
        """None if the workspace is too small."""
        tensor, node = self._builder.tensor, self._builder.node
        weights, inputs = product.src[0], product.src[1]
        width, rows, tokens = weights.ne[0], weights.ne[1], inputs.ne[1]
        slab = min(len(_ROW_NUMBERS), max(1, _SLAB_ITEMS * self._threads // width // 64) * 64)
        addresses = self._workspace.divide(2 * width * tokens, 4 * width * slab, 2 * width * slab)
        if not addresses:
            return []
        narrow_inputs, staged, narrow_weights = addresses

        def numbers(count: int) -> Tensor:
            return tensor(I32, _ROW_NUMBERS.ctypes.data, (count,))

        def narrow(count: int, into: int) -> Tensor:  # unlike a plain copy, this converts with vector instructions
            shape = width, count
            return node("set_rows", into, tensor(F16, into, shape), tensor(F32, staged, shape), numbers(count))

        nodes = []
        if self._narrowed != inputs:
            self._narrowed = inputs
            for first, count in _slabs(tokens, slab):
                source = tensor(F32, inputs.data + first * inputs.nb[1], (width, count))
                nodes += [
                    node("scale", staged, source, 1 / _HEADROOM),
                    narrow(count, narrow_inputs + 2 * width * first),
                ]
        for first, count in _slabs(rows, rows if weights.type == F16 else slab):
            part = tensor(weights.type, weights.data + first * weights.nb[1], (width, count))
            if weights.type != F16:
                nodes += [node("get_rows", staged, part, numbers(count)), narrow(count, narrow_weights)]
                part = tensor(F16, narrow_weights, (width, count))
            factors = part, tensor(F16, narrow_inputs, (width, tokens))
            nodes.append(node("mul_mat", product.data + 4 * first, *factors, strides=tuple(product.nb)))
        return [*nodes, node("scale", product.data, tensor(F32, product.data, (rows, tokens)), _HEADROOM)]


def _slabs(total: int, size: int) -> list[tuple[int, int]]:
    return [(first, min(size, total - first)) for first in range(0, total, size)]


@functools.cache
def pays(kind: int) -> bool:
    """Time a product with weights of this type both ways, on one thread. It takes about 15 ms."""
    width, rows, tokens = 512, 256, 2 * _QUANTISED_TOKENS
    memory, builder, backend = Workspace(2 * MIB), Builder(), graphs.new_backend(threads=1)
    weights, inputs, result = memory.divide(2 * width * rows, 4 * width * tokens, 4 * rows * tokens)
    factors = builder.tensor(kind, weights, (width, rows)), builder.tensor(F32, inputs, (width, tokens))
    product, rewriting = builder.node("mul_mat", result, *factors), _Rewriting(Workspace(2 * MIB), threads=1)
    ways = [product], rewriting.nodes(product)
    candidates, best = [graphs.with_nodes(None, nodes) for nodes in ways], [math.inf, math.inf]
    for index in [0, 1] * 8:
        started = time.perf_counter()
        lib.ggml_backend_graph_compute(backend, candidates[index])
        best[index] = min(best[index], time.perf_counter() - started)
    return best[0] > _MIN_SPEED_UP * best[1]
