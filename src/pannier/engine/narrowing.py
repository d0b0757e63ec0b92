"""Products with F16 weights, with their other factor rounded to F16 too, as on a GPU.

ggml has a kernel for each pairing of types. Which is quicker depends on the processor and the compiler, so it is timed.
"""

import ctypes
import functools
import math
import time

import numpy as np

from pannier.engine import ggml, graphs
from pannier.engine.graphs import F16, F32, I32, Builder, Graph, Workspace
from pannier.planner.plan import MIB

NARROWING_BYTES = 4 * MIB
_PRODUCT = ggml.operation_named("MUL_MAT")
_FEWEST_TOKENS = 8
_MIN_SPEED_UP = 1.1
_TENSORS_PER_NODE = 4
_ROW_NUMBERS = np.arange(8192, dtype=np.int32)


class Narrowing:
    def __init__(self) -> None:
        self._workspace = Workspace(NARROWING_BYTES)

    def choose(self, graph: Graph) -> Graph:
        """Valid until the next call. An input beyond F16's range makes the results infinite or NaN."""
        builder = self._builder = Builder(_TENSORS_PER_NODE * graph.node_count)
        nodes, narrowed = [], None
        for node in graph.nodes[: graph.node_count]:
            product = ggml.Tensor.from_address(node)
            if not _is_plain(product):
                nodes.append(node)
                continue
            weights, factor = product.sources[:2]
            width, tokens = ggml.Tensor.from_address(factor).ne[:2]
            if not (addresses := self._workspace.divide(2 * width * tokens)):
                nodes.append(node)
                continue
            halves = builder.tensor(F16, addresses[0], (width, tokens))
            if factor != narrowed:  # queries, keys and values are made from the same one
                # Unlike a plain copy, this one converts with vector instructions.
                rows = builder.tensor(I32, _ROW_NUMBERS.ctypes.data, (tokens,))
                nodes.append(builder.node("set_rows", addresses[0], halves, factor, rows))
                narrowed = factor
            nodes.append(builder.node("mul_mat", product.data, weights, halves))
        return builder.graph(graph, nodes)


def _is_plain(node: ggml.Tensor) -> bool:
    if node.op != _PRODUCT or not node.flags & graphs.COMPUTED or any(node.parameters):
        return False
    weights, factor = (ggml.Tensor.from_address(source) for source in node.sources[:2])
    return (
        (weights.type, factor.type, factor.nb[0], factor.ne[2:]) == (F16, F32, 4, [1, 1])
        and _FEWEST_TOKENS <= factor.ne[1] <= len(_ROW_NUMBERS)
        and (not weights.buffer or ggml.buffer_is_host(weights.buffer))  # and so not repacked for another kernel
    )


@functools.cache
def pays() -> bool:
    """Time a layer-sized product both ways, on one thread. It takes a few milliseconds."""
    width, rows, tokens = 384, 384, 48
    workspace, builder, backend = Workspace(MIB), Builder(3), graphs.new_backend(threads=1)
    weights, factor, result = workspace.divide(2 * width * rows, 4 * width * tokens, 4 * rows * tokens)
    factors = builder.tensor(F16, weights, (width, rows)), builder.tensor(F32, factor, (width, tokens))
    plain, narrowing = builder.graph(Graph(), [builder.node("mul_mat", result, *factors)]), Narrowing()
    candidates, best = (plain, narrowing.choose(plain)), [math.inf, math.inf]
    for index in [0, 1] * 8:
        started = time.perf_counter()
        graphs.compute(backend, ctypes.addressof(candidates[index]))
        best[index] = min(best[index], time.perf_counter() - started)
    return best[0] > _MIN_SPEED_UP * best[1]
