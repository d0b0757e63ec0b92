"""Attention against numpy, for every instruction set that this processor has."""

import gguf
import numpy as np
import pytest

from pannier.kernels import attention_jobs
from pannier.kernels.attention import Heads
from pannier.kernels.attention_jobs import Cache, Layer, Queries
from pannier.kernels.tiling import TILE_CELLS, Tiles
from tests.support.kernels import INSTRUCTION_SETS, Threads, compiler, guarded

PLAIN = Heads("f16", 64, "f16", 64, capped=False)
KINDS = [PLAIN, Heads("q8_0", 128, "q8_0", 96, capped=True), Heads("f16", 112, "f16", 80, capped=False)]

pytestmark = pytest.mark.parametrize("instructions", INSTRUCTION_SETS, ids=lambda each: each.name)


def stored(values, kind):
    number = gguf.GGMLQuantizationType[kind.upper()]
    raw = gguf.quantize(values.astype(np.float32), number).view(np.uint8)
    return guarded(raw), gguf.dequantize(raw, number).astype(np.float64)


def random_sight(rng, slices, tokens, pool):
    """Each slice has some cells that all share and some of its own, in any order, and perhaps a window."""
    cells, columns = rng.permutation(pool), pool // (slices + 1)
    shared, own = (
        cells[: rng.integers(columns // 2)],
        cells[columns:].reshape(-1)[: slices * columns].reshape(slices, -1),
    )
    rows, visible = np.full((slices, columns), -1, np.int32), np.zeros((slices, tokens, columns), bool)
    window = rng.choice([5, 70, pool])
    for index in range(slices):
        count = rng.integers(len(shared) + 1, columns + 1)
        rows[index, :count] = [*shared, *own[index]][:count]
        ends = np.arange(count - tokens + 1, count + 1)[:, None]
        visible[index] = (np.arange(columns) < ends) & (np.arange(columns) >= ends - window)
    return rows, visible


def check(rng, instructions, heads, rows, visible, kv_heads, group, threads, size=1.0, with_sinks=False):
    (slices, tokens, _), pool, cap = visible.shape, rows.max() + 1, 5.0 * heads.capped
    queries = guarded(size * rng.standard_normal((slices, tokens, kv_heads * group, heads.key_width), np.float32))
    raw_keys, keys = stored(rng.standard_normal((pool, kv_heads, heads.key_width)), heads.key_type)
    raw_values, values = stored(rng.standard_normal((pool, kv_heads, heads.value_width)), heads.value_type)
    for raw in raw_keys, raw_values:
        raw[np.setdiff1d(np.arange(pool), rows[visible.any(axis=1)])] = 255  # no number, where nobody looks
    sinks = guarded(3 * rng.standard_normal(kv_heads * group, np.float32))
    outputs = guarded(np.empty((*queries.shape[:3], heads.value_width), np.float32))
    tiles = Tiles(slices * tokens, min(pool, rows.size))
    assert tiles.show(rows, np.where(visible, 0, -np.inf).astype(np.float16))

    asking = Queries(queries.ctypes.data, queries.strides[1], queries.strides[2], queries.strides[0], tokens)
    caches = [Cache(each.ctypes.data, *each.strides[:2]) for each in (raw_keys, raw_values)]
    addresses = sinks.ctypes.data * with_sinks, outputs.ctypes.data
    layer = Layer(heads, asking, *caches, *addresses, slices * tokens, kv_heads, group, 0.2, cap)
    runner = Threads(threads)
    job = attention_jobs.job(compiler(), runner.memory, instructions, layer, tiles)
    for _ in range(2):  # a job must be ready to run again
        outputs[:] = np.nan
        runner.run([job])

    scores = 0.2 * queries.transpose(0, 2, 1, 3) @ keys[rows].repeat(group, 2).transpose(0, 2, 3, 1)
    scores = np.where(visible[:, None], cap * np.tanh(scores / cap) if cap else scores, -np.inf)
    extra = np.broadcast_to(sinks[:, None, None] if with_sinks else -1e30, (*scores.shape[:3], 1))
    scores = np.concatenate([scores, extra], axis=-1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = (weights / weights.sum(-1, keepdims=True))[..., :-1] @ values[rows].repeat(group, 2).transpose(
        0, 2, 1, 3
    )
    np.testing.assert_allclose(outputs, expected.transpose(0, 2, 1, 3), atol=3e-5 * max(1, size))
    return tiles


@pytest.mark.parametrize("heads", KINDS, ids=lambda each: f"{each.key_type}-{each.key_width}")
def test_random_batches_with_shared_cells_windows_and_sinks(instructions, heads):
    rng = np.random.default_rng(0)
    for index, (slices, tokens) in enumerate([(1, 1), (1, 2), (5, 1), (3, 7), (1, 13), (1, 300), (17, 1), (2, 70)] * 2):
        rows, visible = random_sight(rng, slices, tokens, pool=(slices + 1) * int(rng.integers(4, 700)))
        sizes = int(rng.choice([1, 2, 9])), int(rng.choice([1, 3, 4])), int(rng.choice([1, 2, 16]))
        check(rng, instructions, heads, rows, visible, *sizes, with_sinks=index % 3 == 0)


@pytest.mark.parametrize("heads", KINDS[:2], ids=["plain", "capped"])
@pytest.mark.parametrize("size", [0, 1e-30, 300])
def test_extreme_scores(instructions, heads, size):
    rng = np.random.default_rng(1)
    check(rng, instructions, heads, *random_sight(rng, 2, 9, 1500), kv_heads=2, group=2, threads=4, size=size)


def test_token_that_sees_nothing_gets_zeros(instructions):
    visible = np.ones((1, 3, 300), bool)
    visible[0, 1] = False

    check(np.random.default_rng(2), instructions, PLAIN, np.arange(300)[None], visible, 1, 2, threads=4)


def test_shared_cells_are_listed_once_and_interleaved_sequences_are_parted(instructions):
    owner = np.concatenate([np.full(256, -1), np.tile(np.arange(4), 128)])
    visible = ((owner == -1) | (owner == np.arange(4)[:, None]))[None]

    tiles = check(np.random.default_rng(3), instructions, PLAIN, np.arange(len(owner))[None], visible, 2, 1, threads=2)

    assert tiles.count * TILE_CELLS == len(owner)
    assert (np.count_nonzero(tiles.seen, axis=1) * TILE_CELLS).tolist() == [256 + 128] * 4
