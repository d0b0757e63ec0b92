"""The rewritten graphs, run by ggml, give what the formula for attention gives."""

import itertools

import numpy as np
import pytest

from pannier.engine.llama import graphs
from pannier.engine.llama.attention import Attention
from pannier.engine.llama.folding import fold
from pannier.engine.llama.graphs import F16, F32, I32, Workspace
from pannier.engine.llama.library import lib
from tests.support.logits import undeclared

POOL = 1024
uids = itertools.count(1)


@pytest.fixture(scope="module")
def backend():
    return graphs.new_backend(threads=2)


class Problem:
    """One attention node as llama.cpp lays it out. Its slices share most cells, which lie all over the pool."""

    def __init__(self, slices=1, tokens=16, heads=8, kv_heads=2, key_width=64, value_width=64, cap=0.0):
        self.rng = np.random.default_rng(0)
        self.queries = self.rng.standard_normal((slices, tokens, heads, key_width), np.float32)
        self.keys = self.rng.standard_normal((POOL, kv_heads, key_width)).astype(np.float16)
        self.values = self.rng.standard_normal((POOL, kv_heads, value_width)).astype(np.float16)
        self.rows, self.mask = np.empty((slices, 768), np.int32), np.empty((slices, 1, tokens, 768), np.float16)
        self.result = np.empty((slices, tokens, heads, value_width), np.float32)
        self.builder = graphs.Builder()
        inputs = [
            *(self.tensor(F32, self.queries.swapaxes(1, 2)), self.tensor(F16, self.keys.swapaxes(0, 1))),
            *(self.tensor(F16, self.values.swapaxes(0, 1)), self.tensor(F16, self.mask), self.tensor(I32, self.rows)),
        ]
        signature = "tensor_p (*)(void *, void *, void *, void *, void *, void *, float, float, float)"
        node = undeclared("ggml-base", "ggml_flash_attn_ext_rows", signature)(
            self.builder.context(), *inputs, 0.3, 0, cap
        )
        node.data, node.flags = self.result.ctypes.data, graphs.COMPUTED
        self.graph = graphs.with_nodes(None, [node])
        self.graph.uid = next(uids)

    def tensor(self, kind, array):
        return self.builder.tensor(kind, array.ctypes.data, array.shape[::-1], array.strides[::-1])

    def run(self, backend, attention, depth=600):
        """With new cells, and say whether the graph was rewritten."""
        slices, _, tokens, _ = self.mask.shape
        shared, *private = np.split(self.rng.permutation(POOL), depth + tokens * np.arange(slices + 1))
        self.rows[:], self.mask[:], self.result[:] = -1, -np.inf, np.nan
        for index in range(slices):
            self.rows[index, : depth + tokens] = [*shared, *private[index]]
            for token in range(tokens):
                self.mask[index, 0, token, token : depth + token + 1] = 0  # a sliding window
        chosen = attention.choose(self.graph, threads=2)
        assert lib.ggml_backend_graph_compute(backend, chosen) == 0
        return graphs.nodes_of(chosen) != graphs.nodes_of(self.graph)

    def expected(self):
        group = self.queries.shape[2] // self.keys.shape[1]
        keys, values = (cache[self.rows].repeat(group, axis=2).astype(float) for cache in (self.keys, self.values))
        weights = np.exp(0.3 * np.einsum("sthw,schw->shtc", self.queries, keys) + self.mask)
        return np.einsum("shtc,schw->sthw", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"slices": 8, "tokens": 1},
        {"slices": 3, "tokens": 5, "heads": 9, "kv_heads": 3},
        {"tokens": 63, "heads": 4, "kv_heads": 4, "key_width": 80, "value_width": 80},
        {"tokens": 2, "heads": 16, "kv_heads": 1, "key_width": 96, "value_width": 32},
        {"tokens": 40, "heads": 28, "kv_heads": 7, "key_width": 128, "value_width": 128},  # in passes of 3, 3 and 1
    ],
    ids=str,
)
def test_products_give_the_attention(backend, shape):
    problem, attention = Problem(**shape), Attention(Workspace(64 << 20))

    for depth in 600, 601, 700:  # a new graph, the same one over other cells, and a larger one
        assert problem.run(backend, attention, depth)
        np.testing.assert_allclose(problem.result, problem.expected(), atol=1e-4)


def test_layer_that_overflows_the_workspace_is_left_to_ggml(backend):
    problem = Problem()

    assert not problem.run(backend, Attention(Workspace(100_000)))
    np.testing.assert_allclose(problem.result, problem.expected(), atol=1e-2)


def test_capped_scores_are_left_to_ggml(backend):
    assert not Problem(cap=5.0).run(backend, Attention(Workspace(64 << 20)))


def test_failure_in_the_choice_of_a_graph_is_raised(backend):
    def choose(graph, threads):
        raise ZeroDivisionError

    statuses, problem, hook = [], Problem(), graphs.Hook()
    hook.attach(backend)
    with pytest.raises(ZeroDivisionError), hook.using(choose, 2):
        statuses.append(lib.ggml_backend_graph_compute(backend, problem.graph))

    assert statuses != [0]
    assert problem.run(backend, Attention(Workspace(64 << 20)))


def test_only_batches_that_share_many_cells_are_folded():
    own_cells = np.arange(8 * 1500, dtype=np.int32).reshape(8, 1500)
    one_document = np.tile(own_cells[0], (8, 1))
    everything = np.ones((8, 1, 1500), bool)

    assert fold(one_document, everything, group=3, threads=2).mask.shape == (8, 1504)
    assert fold(own_cells, everything, group=3, threads=2) is None
    assert fold(one_document[:, :20], everything[:, :, :20], group=3, threads=2) is None
    assert fold(one_document[:2], everything[:2], group=1, threads=2) is None
