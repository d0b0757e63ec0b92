"""The rows that an embedding model gives, as embeddings or as scores."""

import math
from array import array

from pannier.engine.ipc.work import Vectors
from pannier.errors import RunnerError

_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")  # other rerankers give logits
_PLACES = 1e9  # as fine as a unit vector's float32. All 17 digits would take a client three times as long to parse


def embeddings(vectors: Vectors, dimensions: int | None, normalize: bool) -> list[list[float]]:
    """Cut first, so that a shortened vector has length 1 too."""
    values, width = array("f", vectors.float32), vectors.width
    kept = min(dimensions or width, width)
    rows = []
    for start in range(0, len(values), width):
        row = values[start : start + kept]
        length = math.hypot(*row)
        if not math.isfinite(length):
            raise RunnerError(
                f"the model's output for input {start // width} is not a number; use a less quantised file of it"
            )
        scale = _PLACES / length if normalize and length else None
        rows.append([round(value * scale) / _PLACES for value in row] if scale else row.tolist())
    return rows


def relevance(vectors: Vectors, architecture: str) -> list[float]:
    scores = [row[0] for row in embeddings(vectors, 1, normalize=False)]
    return scores if architecture in _GIVE_PROBABILITIES else [_sigmoid(score) for score in scores]


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
