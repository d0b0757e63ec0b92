"""GELU against numpy."""

import numpy as np
import pytest

from pannier.kernels import gelu
from tests.support.kernels import INSTRUCTION_SETS, Threads, compiler, guarded

pytestmark = pytest.mark.parametrize("instructions", INSTRUCTION_SETS, ids=lambda each: each.name)


def job(instructions, threads, numbers):
    given = gelu.Arguments(numbers.ctypes.data, numbers.ctypes.data, numbers.nbytes)
    return gelu.job(compiler(), threads.memory, instructions, given)


def test_ordinary_and_extreme_values_in_place(instructions):
    inputs = np.random.default_rng(0).normal(0, 4, 40_000).astype(np.float32)
    inputs[:8] = 0, 1e-30, 30, -30, 1e30, -1e30, np.inf, np.nan
    numbers, threads, wide = guarded(inputs), Threads(2), inputs.astype(np.float64)

    threads.run([job(instructions, threads, numbers)])

    expected = wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
    np.testing.assert_allclose(numbers, expected, rtol=1e-5, atol=2e-6)


def test_part_of_a_vector_is_refused(instructions):
    assert job(instructions, Threads(1), np.zeros(33, np.float32)) is None
