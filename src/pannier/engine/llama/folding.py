"""Decides when a small batch's attention is quicker as matrix products, and lays out their mask. Pure."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TILED_TOKENS = 64  # from this size on, ggml's own attention works in tiles and is as quick

# Costs for one key-value head, in units of what ggml's untiled attention takes for one query and one cell.
_GATHER_COST = 7.0  # per cell
_PRODUCT_COST = 0.25  # per query and cell
_THREAD_COST = 500.0  # of waiting for each other between more operations
_MIN_SPEED_UP = 1.1
_CELL_STEP = 32  # so that a graph serves for several steps


class Fold(NamedTuple):
    cells: NDArray[np.int32]  # all that any token of the batch sees
    mask: NDArray[np.float32]  # by token and cell: 0 or -inf


def fold(rows: NDArray[np.int32], visible: NDArray[np.bool_], group: int, threads: int) -> Fold | None:
    """One list of cells for the whole batch, so that a shared prefix is read once. None if that would not pay.

    llama.cpp cuts a batch into slices. `rows` has the cells of each slice, and `visible` says by slice, token and
    column which of them a token sees. `group` query heads share each key-value head.
    """
    slices, tokens, _ = visible.shape
    seen = np.logical_or.reduce(visible, axis=1)
    cells = np.unique(rows[seen])
    folded_cost = _THREAD_COST * threads + len(cells) * (_GATHER_COST + _PRODUCT_COST * slices * tokens * group)
    if np.count_nonzero(visible) * group < _MIN_SPEED_UP * folded_cost:
        return None
    padding = -len(cells) % _CELL_STEP
    shown = np.zeros((slices, tokens, len(cells) + padding), np.bool_)
    for index in range(slices):
        columns = seen[index]
        shown[index][:, cells.searchsorted(rows[index][columns])] = visible[index][:, columns]
    mask = np.where(shown, np.float32(0), np.float32(-np.inf)).reshape(slices * tokens, -1)
    return Fold(np.concatenate([cells, cells[:1].repeat(padding)]), mask)
