import math
from array import array

import pytest

from pannier.chat import vectors
from pannier.engine.ipc.work import Vectors
from pannier.errors import RunnerError


def rows(*values):
    return Vectors(array("f", [value for row in values for value in row]).tobytes(), len(values[0]), 0)


def test_vector_is_cut_and_then_normalised():
    assert vectors.embeddings(rows([3, 4, 12], [0, 0, 1]), 2, normalize=True) == [pytest.approx([0.6, 0.8]), [0, 0]]
    assert vectors.embeddings(rows([3, 4, 12]), 9, normalize=False) == [[3, 4, 12]]


def test_output_that_is_no_number_is_an_error():
    with pytest.raises(RunnerError, match="input 1"):
        vectors.embeddings(rows([1], [math.nan]), None, normalize=True)


def test_logits_become_probabilities():
    assert vectors.relevance(rows([-1e9], [0], [1e9]), "bert") == pytest.approx([0, 0.5, 1])
