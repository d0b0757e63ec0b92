"""Row operations against numpy, alone and in chains."""

import numpy as np
import pytest

from pannier.kernels import row_jobs
from pannier.kernels.row_jobs import Chain, Division, RowOperation, Spacing
from pannier.kernels.row_operations import OPERATIONS, STEP, TO_HALVES
from tests.support.kernels import INSTRUCTION_SETS, Threads, compiler, guarded

pytestmark = pytest.mark.parametrize("instructions", INSTRUCTION_SETS, ids=lambda each: each.name)

EPSILON = np.float32(1e-5)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)


FORMULAS = {
    "ADD": np.add,
    "MUL": np.multiply,
    "NORM": lambda x, _: rms_norm(x - x.mean(-1, keepdims=True)),
    "RMS_NORM": lambda x, _: rms_norm(x),
    "GELU": lambda x, _: gelu(x),
    "GEGLU": lambda x, y: gelu(x) * y,
    "SWIGLU": lambda x, y: x / 2 * (1 + np.tanh(x / 2)) * y,
}


def planned(instructions, threads, name, first, second, outputs):
    """What `Chain.add` takes."""
    rows, width = outputs.shape
    division, arrays = row_jobs.divide(rows, width, threads.memory.threads), (first, second, outputs)
    spacings = [row_jobs.evenly(each.strides[0] * (len(each) > 1), width, division) for each in arrays]
    operation = RowOperation(name, width, division, *spacings, int(EPSILON.view(np.uint32)))
    addresses = [each.ctypes.data for each in arrays]
    job = row_jobs.job(compiler(), threads.memory, instructions, operation).at(*addresses)
    *read, written = zip(addresses, spacings, strict=True)
    return job, division, read, [written]


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {TO_HALVES}))
def test_random_shapes(instructions, name):
    rng = np.random.default_rng(0)
    for index in range(12):
        rows, width, threads = int(rng.integers(1, 90)), STEP * int(rng.integers(1, 60)), Threads(1 + index % 3)
        first = guarded(rng.normal(1, 4, (rows, width + index % 2 * 5)).astype(np.float32))[:, -width:]
        second = guarded(rng.normal(0, 1, (rows if index % 4 else 1, width)).astype(np.float32))
        outputs = first if index > 7 else guarded(np.zeros((rows, width), np.float32), at_start=index > 3)
        expected = FORMULAS[name](first.astype(np.float64), second)

        threads.run([planned(instructions, threads, name, first, second, outputs)[0]])

        np.testing.assert_allclose(outputs, expected, rtol=2e-5, atol=5e-6)


@pytest.mark.parametrize("name", ["GELU", "SWIGLU", "NORM", "RMS_NORM"])
def test_extreme_values(instructions, name):
    extremes = [0, 1e-30, 30, -30, 200, -200, 1e12, -1e12, np.nan]
    numbers, threads = guarded(np.outer(extremes, np.arange(1, 1 + STEP)).astype(np.float32)), Threads(1)
    expected = FORMULAS[name](numbers.astype(np.float64), 1)

    threads.run([planned(instructions, threads, name, numbers, ones := np.ones_like(numbers), numbers)[0]])

    np.testing.assert_allclose(numbers, expected * ones, rtol=2e-5, atol=5e-6)


@pytest.mark.parametrize("name", ["GELU", "SWIGLU"])
def test_activation_of_the_largest_numbers_is_the_number_or_zero(instructions, name):
    numbers, threads = guarded(np.tile(np.float32([1e30, -1e30, 3e38, np.inf]), (1, STEP))), Threads(1)
    expected, ones = np.maximum(numbers, 0), np.ones_like(numbers)

    threads.run([planned(instructions, threads, name, numbers, ones, numbers)[0]])

    np.testing.assert_allclose(numbers, expected, rtol=1e-6, atol=1e-6)


def test_halves_with_their_axes_exchanged(instructions):
    source = guarded(np.random.default_rng(0).normal(0, 1e4, (37, 5, 48)).astype(np.float32)).swapaxes(0, 1)
    halves, threads = guarded(np.zeros(source.shape, np.float16)), Threads(2)
    first, outputs = (Spacing(each.strides[1], each.strides[0], each.nbytes) for each in (source, halves))
    operation = RowOperation(TO_HALVES, 48, Division(5 * 37, 37), first, outputs, outputs)
    job = row_jobs.job(compiler(), threads.memory, instructions, operation)

    threads.run([job.at(source.ctypes.data, halves.ctypes.data, halves.ctypes.data)])

    assert np.array_equal(halves, source.astype(np.float16))


def test_chains_give_what_single_jobs_do_however_operands_overlap(instructions):
    rng, threads, followers = np.random.default_rng(0), Threads(3), 0
    for _ in range(60):
        memory = guarded(rng.uniform(0.5, 1.5, (200, 512)).astype(np.float32))
        expected, chain, made, heads = memory.astype(np.float64), Chain(), [], []
        for _ in range(6):
            name, rows = rng.choice(["ADD", "MUL", "RMS_NORM"]), rng.choice([40, 40, 40, 33])
            starts = rng.choice([0, 60, 120], 3) + rng.choice([0, 0, 9])
            first, second, outputs = (slice(start, start + rows) for start in starts)
            expected[outputs] = FORMULAS[name](expected[first], expected[second])
            made.append(planned(instructions, threads, str(name), memory[first], memory[second], memory[outputs]))
            heads += [] if chain.add(*made[-1]) else [made[-1][0]]

        threads.run(heads)

        followers += len(made) - len(heads)
        np.testing.assert_allclose(memory, expected, rtol=1e-4)
    assert followers > 60
