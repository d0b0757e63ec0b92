"""Products against numpy, for every type of weights and every instruction set that this processor has."""

import gguf
import numpy as np
import pytest

from pannier.kernels import product_jobs
from pannier.kernels.arithmetic import arithmetic
from pannier.kernels.product import panel_rows
from pannier.kernels.product_jobs import Batch, Matrix, Rows
from pannier.kernels.weights import WEIGHT_TYPES
from tests.support.kernels import INSTRUCTION_SETS, Threads, compiler, guarded

# Where a block has its factors, as halves.
FACTORS = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_K": (0, 2), "q5_K": (0, 2), "q6_K": (208,), "mxfp4": ()}


def each_arithmetic(*names):
    found = [arithmetic(WEIGHT_TYPES[name], each) for name in names for each in INSTRUCTION_SETS]
    return pytest.mark.parametrize("how", found, ids=lambda how: f"{how.weights.name}-{how.instructions.name}")


def random_weights(rng, kind, shape, fill=None):
    """The bytes, and what they stand for."""
    number = gguf.GGMLQuantizationType[kind.name.upper()]
    if kind.largest:
        blocks = rng.integers(256, size=(np.prod(shape) // kind.block, kind.block_bytes), dtype=np.uint8)
        if fill is not None:
            blocks[:] = fill
        for offset in FACTORS.get(kind.name, (0,)):
            blocks[:, offset : offset + 2] = rng.normal(size=(len(blocks), 1)).astype(np.float16).view(np.uint8)
        if kind.name == "mxfp4":
            blocks[:, 0] = rng.choice([0, 1, 2, 125, 127, 130], len(blocks))
        raw = blocks.reshape(*shape[:-1], -1)
    else:
        raw = gguf.quantize(rng.standard_normal(shape, np.float32), number).view(np.uint8)
    return raw, gguf.dequantize(raw, number).astype(np.float64)


def as_rounded(how, inputs):
    if how.kind == "floats":
        return inputs
    blocks = inputs.reshape(*inputs.shape[:-1], -1, how.weights.block)
    factor = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / np.float32(
        32767 if how.kind == "words" else 127
    )
    return (np.rint(blocks * (1 / factor)) * factor.astype(np.float64)).reshape(inputs.shape)


def multiply(how, raw, inputs, choices=None, threads=None, at_start=False, packed=False):
    """Weights by expert and row, and inputs by token and choice."""
    threads, used = threads or Threads(2), 1 if choices is None else choices.shape[1]
    raw, inputs = guarded(raw, at_start=at_start), guarded(inputs, at_start=at_start)
    outputs = guarded(np.full((len(inputs), used, raw.shape[1]), np.nan, np.float32), at_start=at_start)
    choices = None if choices is None else guarded(choices.astype(np.int32))

    def rows(array):
        return Rows(array.ctypes.data, array.strides[0], array.strides[1] * (array.shape[1] > 1))

    matrix = Matrix(raw.ctypes.data, inputs.shape[2], raw.shape[1], raw.strides[1], len(raw), raw.strides[0])
    if packed:
        copy = guarded(np.zeros_like(raw), at_start=at_start)
        count, target = threads.memory.threads, copy.ctypes.data
        threads.run([product_jobs.packing_job(compiler(), count, how.weights, how.instructions, matrix, target)])
        matrix, raw[:] = matrix._replace(address=target, packed=True), 0
    batch = Batch(rows(inputs), len(inputs), None if choices is None else rows(choices), used)
    made = product_jobs.jobs(compiler(), threads.memory, how, matrix, batch, rows(outputs))
    for _ in range(2):  # a job must be ready to run again
        outputs[:] = np.nan
        threads.run(made)
    return outputs


def may_be_integers(how, inputs):
    return how.weights.name in ("f16", "bf16") and len(inputs) >= 32


def assert_product(found, how, weights, inputs):
    """To the precision of floats, given how the inputs are rounded. Weights are by token, choice and row."""
    expected = np.einsum("tcrw,tcw->tcr", weights, as_rounded(how, inputs))
    bound = np.einsum("tcrw,tcw->tcr", np.abs(weights) + np.abs(weights).max(), np.abs(inputs))
    assert (np.abs(found - expected) <= (5e-5 if may_be_integers(how, inputs) else 1e-6) * bound).all()


@each_arithmetic(*WEIGHT_TYPES)
def test_random_shapes_with_ragged_edges(how):
    rng = np.random.default_rng(0)
    for index, tokens in enumerate([1, 2, 3, 4, 5, 6, 7, 13, 270]):
        rows = panel_rows(how) + int(rng.integers(60)) * (index > 0)
        width = how.weights.block * int(rng.integers(1, (2600 if tokens < 99 else 600) // how.weights.block))
        raw, weights = random_weights(rng, how.weights, (1, rows, width))
        inputs = rng.standard_normal((tokens, 1, width), np.float32)
        found = multiply(how, raw, inputs, threads=Threads(int(rng.choice([1, 2, 3, 16]))), at_start=index % 2)
        assert_product(found, how, weights[None], inputs)


@each_arithmetic(*WEIGHT_TYPES)
def test_packed_weights_give_the_same_products(how):
    """To the bit, but for 5 to 8 tokens, which take another kernel once the weights are packed."""
    rng = np.random.default_rng(5)
    for index, tokens in enumerate([1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 41]):
        rows = panel_rows(how) + how.instructions.lanes * int(rng.integers(40)) * (index > 0)
        width = how.weights.block * int(rng.integers(1, 1800 // how.weights.block))
        raw, weights = random_weights(rng, how.weights, (1, rows, width))
        inputs = rng.standard_normal((tokens, 1, width), np.float32)
        threads = Threads(int(rng.choice([1, 2, 3, 16])))
        found = multiply(how, raw, inputs, threads=threads, at_start=index % 2, packed=True)
        assert_product(found, how, weights[None], inputs)
        assert 5 <= tokens <= 8 or np.array_equal(found, multiply(how, raw, inputs))


@each_arithmetic(*WEIGHT_TYPES)
def test_extreme_values_overflow_nothing(how):
    rng = np.random.default_rng(1)
    levels = [1, -1, 0, 1e-38, 1e-20, 1e20]
    inputs = np.repeat(np.array(levels, np.float32), 512).reshape(len(levels), 1, 512)
    for fill in 0, 0x77, 0x7F, 0x80, 0xFF:
        raw, weights = random_weights(rng, how.weights, (1, 32, 512), fill)
        found = multiply(how, raw, inputs)
        assert_product(np.delete(found, 3, 0), how, weights[None], np.delete(inputs, 3, 0))
        assert np.abs(found[3]).max() < 1e-25


@each_arithmetic("f16", "bf16")
@pytest.mark.parametrize("outlier", [1, 100])
@pytest.mark.parametrize("packed", [False, True])
def test_large_batch_of_halves_is_more_exact_than_with_inputs_as_halves(how, outlier, packed):
    rng = np.random.default_rng(6)
    raw, (weights,) = random_weights(rng, how.weights, (1, 48, 384))
    inputs = rng.standard_normal((50, 384), np.float32)
    inputs[:, 7] *= outlier

    found = multiply(how, raw, inputs[:, None], packed=packed)[:, 0]

    exact, as_ggml = inputs @ weights.T, inputs.astype(np.float16) @ weights.T
    assert np.linalg.norm(found - exact) < np.linalg.norm(as_ggml - exact)


@each_arithmetic("f16")
@pytest.mark.parametrize("level", [0, 1e-20, 1, 1e20])
def test_halves_that_line_up_with_their_inputs_overflow_nothing(how, level):
    weights = np.concatenate([np.full((16, 64), 65504), -np.eye(64), np.full((16, 64), 6e-8), np.zeros((16, 64))])
    weights = weights.astype(np.float16)
    inputs = np.concatenate([np.eye(64), np.ones((1, 64))]).astype(np.float32) * np.float32(level)

    found = multiply(how, weights.view(np.uint8)[None], inputs[:, None])[:, 0]

    assert found == pytest.approx(inputs @ weights.T.astype(np.float64), rel=1e-3, abs=0)


@each_arithmetic("q4_K", "q8_0", "f16")
@pytest.mark.parametrize("tokens", [4, 40])
def test_input_that_is_no_number_spoils_its_own_token_and_no_other(how, tokens):
    raw, _ = random_weights(np.random.default_rng(2), how.weights, (1, 32, 512))
    inputs = np.ones((tokens, 1, 512), np.float32)
    inputs[1, 0, 300], inputs[2, 0, 7] = np.nan, np.inf

    assert np.isfinite(multiply(how, raw, inputs)).any(axis=(1, 2)).tolist() == [True, False, False] + [True] * (
        tokens - 3
    )


@each_arithmetic("q4_K", "mxfp4", "f16")
@pytest.mark.parametrize(
    ("tokens", "experts", "used", "inputs_each"), [(1, 8, 2, 1), (7, 9, 3, 1), (9, 5, 3, 3), (300, 2, 2, 1)]
)
@pytest.mark.parametrize("packed", [False, True])
def test_each_token_goes_to_its_experts(how, tokens, experts, used, inputs_each, packed):
    rng = np.random.default_rng(3)
    raw, weights = random_weights(rng, how.weights, (experts, 48 if packed else 35, 256))
    inputs = rng.standard_normal((tokens, inputs_each, 256), np.float32)
    choices = np.array([rng.permutation(experts)[:used] for _ in range(tokens)])
    choices[-1, -1] = -1
    chosen = weights[choices] * (choices >= 0)[..., None, None]

    assert_product(multiply(how, raw, inputs, choices, packed=packed), how, chosen, inputs)


@each_arithmetic("q4_K")
@pytest.mark.parametrize("experts", [1, 4])
def test_batch_too_large_for_the_shared_memory_gives_the_same_in_passes(how, experts):
    rng = np.random.default_rng(4)
    raw, _ = random_weights(rng, how.weights, (experts, 40, 512))
    inputs, choices = rng.standard_normal((50, 1, 512), np.float32), rng.integers(experts, size=(50, 2))
    choices = choices if experts > 1 else None

    small = multiply(how, raw, inputs, choices, Threads(2, shared_bytes=8192))

    assert np.array_equal(small, multiply(how, raw, inputs, choices))


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize(("rows", "slots"), [(2048, 1), (8192, 4), (49152, 1), (576, 512), (2048, 512)])
def test_no_thread_has_much_more_than_its_share(rows, slots, threads):
    size = product_jobs.run_slots(slots, rows // 16, 4, threads)
    runs = -(-slots // size)
    item_rows = product_jobs.divide(rows, 1152, 16, runs, min(size, slots), threads)
    rounds = -(-runs * -(-rows // item_rows) // threads)

    assert rounds * item_rows * min(size, slots) <= 1.15 * rows * slots / threads
