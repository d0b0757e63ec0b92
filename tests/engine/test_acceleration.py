"""The kernels in llama.cpp's own graphs: where they run, that the logits stay, and when they are left out."""

import dataclasses
from contextlib import ExitStack, closing

import numpy as np
import pytest

from pannier.engine.llama import acceleration, contests, graphs, huge_pages, loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.graphs import F16, F32, Builder
from pannier.engine.llama.library import lib, text
from pannier.engine.llama.rewrite import Rewrite
from pannier.engine.llama.rewriter import Rewriter
from pannier.kernels import compiling, instructions, jobs
from pannier.kernels.weights import WEIGHT_TYPES
from pannier.planner.plan import MIB, ContextShape, Files, Placement
from tests.support import tiny
from tests.support.logits import Direct

pytestmark = pytest.mark.skipif(not instructions.of_this_processor(), reason="no kernels for this processor")

TOKENS = np.random.default_rng(0).integers(32, 127, 300).tolist()


class Watched(ExitStack):
    """A context whose kernels all count as winners, or as losers. It notes what ggml is left to do."""

    def __init__(self, monkeypatch, path, wins=True, cache_type="f16"):
        super().__init__()
        self.left, self.rewrites, choose, rewrite = set(), 0, Rewriter.choose, Rewrite

        def watch(rewriter, graph, threads):
            chosen = choose(rewriter, graph, threads)
            self.left |= {text(lib.ggml_op_desc(node)) for node in graphs.nodes_of(chosen) if is_large(node)}
            return chosen

        def count(*arguments):
            self.rewrites += 1
            return rewrite(*arguments)

        monkeypatch.setattr(acceleration, "wins", lambda *_: wins)
        monkeypatch.setattr(Rewriter, "choose", watch)
        monkeypatch.setattr("pannier.engine.llama.rewriter.Rewrite", count)
        self.model = self.enter_context(closing(loading.load_model(Files(str(path)), Placement())))
        shape = ContextShape(1024, 4, 256, 16, cache_type=cache_type)
        self.context = self.enter_context(closing(Context(self.model, shape, 2, [], 0)))

    def read(self, *counts):
        for end, count in zip(np.cumsum(counts), counts, strict=True):
            logits = self.context.logits([(TOKENS[end - count : end], int(end - count), 0, 1)])
        return logits[0].copy()


def is_large(node):
    """Of products, only those with weights, and not the router of a few experts."""
    if not text(lib.ggml_op_desc(node)).startswith("MUL_MAT"):
        return True
    return text(node.src[0].name).endswith(".weight") and node.src[0].ne[1] >= 32


def error(found, path, count):
    with Direct(path) as direct:
        expected = direct.read(TOKENS[:count])
    return np.abs(found - expected).max() / expected.std()


@pytest.mark.parametrize("arch", tiny.ARCHITECTURES)
@pytest.mark.parametrize(("weights", "cache", "tolerance"), [("F16", "f16", 0.02), ("Q4_0", "q8_0", 0.3)])
def test_kernels_take_over_and_keep_the_logits(arch, weights, cache, tolerance, tmp_path, monkeypatch):
    path = tiny.write(arch, tmp_path, tensor_type=weights)
    with Watched(monkeypatch, path, cache_type=cache) as watched:
        logits = watched.read(250, 7, 1, 1)

    assert "CUSTOM" in watched.left
    assert not watched.left & {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "SWIGLU", "GEGLU"}
    assert error(logits, path, 259) < tolerance


def test_graph_that_was_met_before_is_not_rewritten(tmp_path, monkeypatch):
    path = tiny.write("llama", tmp_path)
    with Watched(monkeypatch, path) as watched:
        logits = watched.read(3, 1, 1, 3, 1, 3, 3, 1)

    assert watched.rewrites == 2
    assert error(logits, path, 16) < 0.02


@pytest.mark.parametrize("setting", ["1", "0"])
def test_kernels_that_lose_or_are_turned_off_leave_all_to_ggml(setting, tmp_path, monkeypatch):
    path = tiny.write("llama", tmp_path, tensor_type="Q4_0")
    monkeypatch.setenv("PANNIER_KERNELS", setting)
    with Watched(monkeypatch, path, wins=setting == "0") as watched:
        logits = watched.read(40)

    assert "CUSTOM" not in watched.left
    assert error(logits, path, 40) < 1e-4


@pytest.mark.parametrize(("hidden", "ours"), [(-np.inf, True), (-2, False)])
def test_mask_with_biases_is_left_to_ggml(hidden, ours):
    rng, builder = np.random.default_rng(0), Builder()
    queries, result = rng.standard_normal((2, 3, 64), np.float32)
    keys = rng.standard_normal((70, 64)).astype(np.float16)
    mask = np.where(rng.random((3, 70)) < 0.5, 0, hidden).astype(np.float16)
    pairs = (F32, queries), (F16, keys), (F16, keys), (F16, mask)
    sources = [builder.tensor(kind, array.ctypes.data, array.shape[::-1]) for kind, array in pairs]
    node = builder.node("flash_attn_ext", result.ctypes.data, *sources, 0.1, 0, 0)
    rewriter = Rewriter(acceleration.compiler(), lambda *_: True, 1 << 20)

    chosen = rewriter.choose(graphs.with_nodes(None, [node]), 2)
    lib.ggml_backend_graph_compute(graphs.new_backend(threads=3), chosen)  # one more than the rewriter expects

    weights = np.exp(0.1 * queries @ keys.T + mask)
    assert (graphs.nodes_of(chosen) != [node]) == ours
    assert result == pytest.approx(weights / weights.sum(1, keepdims=True) @ keys, abs=2e-3)


def test_graph_whose_nodes_stay_in_place_is_rewritten_when_an_operand_moves():
    builder, rewriter = Builder(), Rewriter(acceleration.compiler(), lambda *_: True, 1 << 20)
    numbers = np.arange(4 * 32, dtype=np.float32).reshape(4, 32)
    first, second = (builder.tensor(F32, numbers.ctypes.data, (32,)) for _ in range(2))
    graph = graphs.with_nodes(None, [builder.node("add", numbers[3].ctypes.data, first, second)])

    for row in 1, 2, 1:
        second.data = numbers[row].ctypes.data
        lib.ggml_backend_graph_compute(graphs.new_backend(threads=1), rewriter.choose(graph, 1))
        assert np.array_equal(numbers[3], numbers[0] + numbers[row])


@pytest.mark.parametrize(("width", "ours"), [(32, True), (24, False)])
def test_row_that_is_no_whole_number_of_steps_is_left_to_ggml(width, ours):
    builder, rewriter = Builder(), Rewriter(acceleration.compiler(), lambda *_: True, 1 << 20)
    numbers = np.arange(4 * width, dtype=np.float32).reshape(4, width)
    expected = np.stack([*numbers[:2], numbers[0] + numbers[1], numbers[3]])
    sources = [builder.tensor(F32, row.ctypes.data, (width,)) for row in numbers[:2]]
    node = builder.node("add", numbers[2].ctypes.data, *sources)

    chosen = rewriter.choose(graphs.with_nodes(None, [node]), 1)
    lib.ggml_backend_graph_compute(graphs.new_backend(threads=1), chosen)

    assert (graphs.nodes_of(chosen) != [node]) == ours
    assert np.array_equal(numbers, expected)


def test_contest_is_held_once_and_its_result_decides(tmp_path, monkeypatch):
    speed_ups, real = [], contests.speed_up
    monkeypatch.setattr(acceleration.compiler(), "folders", [tmp_path])
    monkeypatch.setattr(contests, "speed_up", lambda *given: speed_ups.append(real(*given)) or speed_ups[-1])
    wins = acceleration.wins.__wrapped__

    wins(WEIGHT_TYPES["q4_K"], True)
    (remembered,) = tmp_path.glob("speed-up-*")
    verdicts = [remembered.write_text(figure) and wins(WEIGHT_TYPES["q4_K"], True) for figure in ("0.9", "2")]

    assert len(speed_ups) == 1
    assert verdicts == [False, True]


def test_compiled_code_is_kept_where_it_can_be_and_a_damaged_file_is_replaced(tmp_path):
    (tmp_path / "a file").touch()
    written = []

    def write(chosen):
        written.append(chosen)
        return jobs.dispatcher(chosen)

    def load():
        assert compiling.Compiler([tmp_path / "a file", tmp_path]).address(write, instructions.of_this_processor()[0])
        return len(written)

    assert [load(), load()] == [1, 1]
    (kept,) = tmp_path.glob("*/write-*.o")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert [load(), load()] == [2, 2]


def test_huge_pages_are_asked_for_within_the_weights_but_not_for_a_table_that_is_read_here_and_there():
    mappings = "".join(
        f"{start:x}-{end:x} r--s 00000000 fe:00 {inode}    /models/a b\nRss:  4 kB\nVmFlags: rd mr {flag} \n"
        for start, end, inode, flag in [
            (MIB, 7 * MIB, 5, ""),
            (8 * MIB, 12 * MIB, 5, "rr"),
            (12 * MIB, 16 * MIB, 6, ""),
        ]
    )

    assert list(huge_pages.pages(mappings, {5})) == [2 * MIB, 4 * MIB]


def test_row_operations_agree_with_ggml_in_their_contest():
    assert contests.speed_up(acceleration.compiler(), "row operations", False, None) > 0


@pytest.mark.parametrize("few", [False, True])
def test_kernel_with_other_results_loses_its_contest(few, monkeypatch):
    right, wrong = WEIGHT_TYPES["q4_0"], dataclasses.replace(WEIGHT_TYPES["q4_0"], zero=7)
    assert contests.speed_up(acceleration.compiler(), right, few, None) > 0

    monkeypatch.setitem(WEIGHT_TYPES, "q4_0", wrong)
    assert contests.speed_up(compiling.Compiler([]), wrong, few, None) == 0
