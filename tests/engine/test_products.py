"""The rewritten products, run by ggml, against numpy's."""

import gguf
import numpy as np
import pytest

from pannier.engine.llama import graphs, products
from pannier.engine.llama.graphs import F32, Workspace
from pannier.engine.llama.library import lib
from pannier.engine.llama.names import type_named
from pannier.engine.llama.products import Products


@pytest.fixture
def paying(monkeypatch):
    monkeypatch.setattr(products, "pays", lambda kind: True)


def quantised(rng, kind, rows, width):
    written_as = kind if kind.name != "IQ4_NL" else gguf.GGMLQuantizationType.Q4_0  # which has the same layout
    return gguf.quantize(rng.standard_normal((rows, width), np.float32), written_as)


def errors(kind, rows=700, width=1024, tokens=301, size=1.0, workspace_bytes=64 << 20):
    """Of two products with one input and a third with another, relative to the results. None if none was rewritten."""
    rng, builder, kind = np.random.default_rng(0), graphs.Builder(), gguf.GGMLQuantizationType[kind.upper()]
    weights = [quantised(rng, kind, rows, width) for _ in range(3)]
    first, second = (size * rng.standard_normal((tokens, width), np.float32) for _ in range(2))
    inputs, results = [first, first, second], np.full((3, tokens, rows), np.nan, np.float32)
    nodes = []
    for matrix, vectors, result in zip(weights, inputs, results, strict=True):
        left = builder.tensor(kind.value, matrix.ctypes.data, (width, rows))
        right = builder.tensor(F32, vectors.ctypes.data, (width, tokens))
        nodes.append(builder.node("mul_mat", result.ctypes.data, left, right))
    chooser = Products(Workspace(workspace_bytes))
    graph = chooser.choose(graphs.with_nodes(None, nodes), threads=1)
    if graphs.nodes_of(graph) == nodes:
        return None
    assert lib.ggml_backend_graph_compute(graphs.new_backend(threads=2), graph) == 0
    expected = np.array([right @ gguf.dequantize(left, kind).T for left, right in zip(weights, inputs, strict=True)])
    return np.abs(results - expected).max() / expected.std()


@pytest.mark.parametrize("kind", products.TYPES)
@pytest.mark.parametrize("rows", [700, 701], ids=["in slabs", "past the tiled kernel"])
def test_products_are_right_to_f16s_precision(paying, kind, rows):
    assert errors(kind, rows) < 0.003


@pytest.mark.parametrize("size", [0.01, 1e6])
def test_inputs_may_be_small_or_far_beyond_f16s_range(paying, size):
    assert errors("Q8_0", size=size) < 0.003


@pytest.mark.parametrize("case", [{"tokens": 32}, {"rows": 16}, {"workspace_bytes": 1 << 20}], ids=str)
def test_small_products_and_those_without_room_are_left_to_ggml(paying, case):
    assert errors("Q8_0", **case) is None


@pytest.mark.parametrize(("plain_s", "pays"), [(1.5, True), (1.05, False)])
def test_choice_follows_the_timing(monkeypatch, plain_s, pays):
    clock = iter([0, plain_s, 0, 1] * 8)
    monkeypatch.setattr(products.time, "perf_counter", lambda: next(clock, 0))

    assert products.pays.__wrapped__(type_named("q8_0")) == pays
