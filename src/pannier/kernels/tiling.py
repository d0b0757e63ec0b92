"""Sorting the cells that a batch sees into tiles for attention. It is done once for a step, and serves every layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE_CELLS = 64
_TOKENS_AT_ONCE = 32  # bounds the memory that this takes


class Tiles:
    """Each cell is listed once, however many sequences share it, and beside those that the same tokens see."""

    def __init__(self, tokens: int, most_cells: int) -> None:
        self.capacity = -(-most_cells // TILE_CELLS)
        self.count = np.zeros(1, np.int64)
        self.cells = np.zeros((self.capacity + 1) * TILE_CELLS, np.int32)  # kernels prefetch a tile beyond the last
        self.seen = np.zeros((tokens, self.capacity), np.uint64)  # by token and tile, a bit for each cell
        self.addresses = self.count.ctypes.data, self.cells.ctypes.data, self.seen.ctypes.data

    def show_all(self, cells: int) -> None:
        self._list(np.arange(cells))
        self.seen[:] = np.packbits(np.arange(self.capacity * TILE_CELLS) < cells, bitorder="little").view(np.uint64)

    def show(self, rows: NDArray[np.integer], mask: NDArray[np.floating[Any]]) -> bool:
        """False if the mask has anything but 0 and minus infinity, which tiles cannot express.

        llama.cpp cuts a batch into slices. `rows` has the cells of each slice, and -1 for none. The mask is by slice,
        token and place in that list.
        """
        hidden = np.array(-np.inf, mask.dtype).view(kind := f"u{mask.itemsize}")
        bits = mask.view(kind)  # numpy is slow to compare halves
        last_seer = np.zeros(rows.max() + 2, np.uint16)  # by cell, counted from 1. The end stands for no cell
        for cells, first, part in _parts(rows, bits):
            visible = part == 0
            if np.count_nonzero(visible) + np.count_nonzero(part == hidden) < part.size:
                return False
            last = (visible * np.arange(first + 1, first + len(part) + 1, dtype=np.uint16)[:, None]).max(axis=0)
            last_seer[cells] = np.maximum(last_seer[cells], last)
        used = np.flatnonzero(last_seer[:-1])
        order = used[last_seer[used].argsort(kind="stable")]
        size = self._list(order)
        place = np.full(len(last_seer), size)
        place[order] = np.arange(len(order))
        for cells, first, part in _parts(rows, bits):
            shown = np.zeros((len(part), size + 1), np.bool_)
            shown[:, place[cells]] = part == 0
            packed = np.packbits(shown[:, :size], axis=1, bitorder="little")
            self.seen.view(np.uint8)[first : first + len(part), : size // 8] = packed
        return True

    def _list(self, cells: NDArray[np.integer]) -> int:
        """The last tile is filled up with a cell that is in use, since another may hold anything."""
        self.count[0] = count = -(-len(cells) // TILE_CELLS)
        self.cells[: len(cells)] = cells
        self.cells[len(cells) : count * TILE_CELLS] = cells[-1:]
        return count * TILE_CELLS


def _parts(rows: NDArray[Any], mask: NDArray[Any]) -> Iterator[tuple[NDArray[Any], int, NDArray[Any]]]:
    """The cells of some tokens, the number of the first of those in the batch, and their mask."""
    tokens = mask.shape[1]
    for index, cells in enumerate(rows.astype(np.intp)):
        for first in range(0, tokens, _TOKENS_AT_ONCE):
            yield cells, index * tokens + first, mask[index, first : first + _TOKENS_AT_ONCE]
