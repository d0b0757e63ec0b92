"""Finds the largest logits without sorting them all.

The logits are laid out as a table. At least `count` of them reach the count-th largest of its columns' maxima, and few
others do: that is far cheaper than a partition.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]
Shortlists = tuple[Ids, Logits]  # the largest logits of each row of a batch, in any order

LOWEST = np.finfo(np.float32).min
_COLUMNS = 1024
_COLUMN_LENGTH = 32


def top(logits: Logits, count: int) -> Ids:
    """The ids of the largest logits that are not masked, largest first."""
    bound = LOWEST
    if count <= _COLUMNS // 4 and len(logits) >= 2 * _COLUMNS:
        maxima = np.maximum.reduce(logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS))
        maxima.partition(-count)
        bound = max(maxima[-count], LOWEST)
    elif count < len(logits):
        bound = max(np.partition(logits, -count)[-count], LOWEST)
    return sorted_from(logits, bound)[:count]


def sorted_from(logits: Logits, bound: float | np.float32) -> Ids:
    ids = (logits >= bound).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")]


def shortlists(rows: Logits, count: int) -> Shortlists | None:
    """None if some row has too few logits that are numbers."""
    ranked = tops(rows, count)
    if any(len(ids) < count for ids in ranked):
        return None
    ids = np.array(ranked)
    return ids, np.take_along_axis(rows, ids, axis=1)


def ranked_order(lists: Shortlists) -> Ids:
    """What sorts each row as `top` does: the largest first, and of equals the lowest id."""
    ids, scores = lists
    ascending = np.sort(scores)
    has_ties = (ascending[:, 1:] == ascending[:, :-1]).any()
    return np.lexsort((ids, -scores)) if has_ties else (-scores).argsort()  # the second is several times quicker


def tops(rows: Logits, count: int) -> list[Ids]:
    """`top` of every row, in one pass over them: only the few columns that reach the bound are read again."""
    size = rows.shape[1]
    columns = size // _COLUMN_LENGTH
    if columns < 4 * count:
        return [top(logits, count) for logits in rows]
    tabled = columns * _COLUMN_LENGTH
    maxima = np.maximum.reduce(rows[:, :tabled].reshape(-1, _COLUMN_LENGTH, columns), axis=1)
    bounds = np.maximum(np.partition(maxima, -count)[:, -count], LOWEST)
    row, column = np.divmod(np.flatnonzero(maxima >= bounds[:, None]), columns)
    in_columns = np.add.outer(row * size + column, np.arange(0, tabled, columns))
    past_table = np.add.outer(np.arange(0, rows.size, size), np.arange(tabled, size))
    reaching = in_columns[rows.take(in_columns) >= bounds[row, None]], past_table[rows[:, tabled:] >= bounds[:, None]]
    places = np.sort(np.concatenate(reaching))
    row, ids = np.divmod(places, size)
    ids = ids[np.lexsort((-rows.take(places), row))]
    return [ids[start:end][:count] for start, end in pairwise(row.searchsorted(np.arange(len(rows) + 1)).tolist())]
