"""Reading the keys or the values of a tile of the KV cache, as floats."""

from collections.abc import Callable

from pannier.kernels.code import F16, F32, I8, I32, I64, LINE_BYTES, Value, Variable, columns, vector
from pannier.kernels.tiling import TILE_CELLS
from pannier.kernels.weights import WEIGHT_TYPES


def _f16(row: Value, first: Value, count: int) -> Value:
    return row.code.load(vector(F16, count), row + first * 2).to(F32)


def _q8_0(row: Value, first: Value, count: int) -> Value:
    block = row + first // 32 * 34
    factor = row.code.load(vector(F16, 1), block).to(F32).splat(count)
    return row.code.load(vector(I8, count), block + first % 32 + 2).to(I32).to(F32) * factor


CACHE_TYPES: dict[str, Callable[[Value, Value, int], Value]] = {"f16": _f16, "q8_0": _q8_0}


class CacheTile:
    """Some heads of a tile. `cells` is the address of its cells' numbers, which the next tile's follow."""

    def __init__(
        self, kind: str, width: int, start: Value, strides: tuple[Value, Value], heads: Value, cells: Value
    ) -> None:
        self.code, self.width, self.heads, self._read = start.code, width, heads, CACHE_TYPES[kind]
        self._start, (self._cell_bytes, self.head_bytes), self._cells = start, strides, cells
        self._size = width // WEIGHT_TYPES[kind].block * WEIGHT_TYPES[kind].block_bytes
        self._cell_ahead, self._head_ahead = (Variable(self.code.number(each)) for each in (TILE_CELLS, 0))

    def row(self, cell: Value, head: Value | int = 0) -> Value:
        number = self.code.load(I32, self._cells + cell * 4).to(I64)
        return self._start + number * self._cell_bytes + self.head_bytes * head

    def read(self, row: Value, first: int) -> Value:
        return self._read(row, self.code.number(first), self.code.lanes)

    def prefetch(self, row: Value) -> None:
        for offset in range(0, self._size, LINE_BYTES):
            self.code.prefetch(row + offset)

    def convert(self, head: Value, target: Value) -> None:
        with self.code.loop(0, TILE_CELLS) as cell:
            self._prefetch_next_tile()
            row = self.row(cell, head)
            for first in range(0, self.width, self.code.lanes):
                self.code.store(self.read(row, first), target + cell * (4 * self.width) + 4 * first)

    def convert_turned(self, head: Value, target: Value) -> None:
        """So that lanes are cells."""
        code = self.code
        with code.loop(0, TILE_CELLS, code.lanes) as cell:
            with code.loop(0, code.lanes):
                self._prefetch_next_tile()
            rows = [self.row(cell + lane, head) for lane in range(code.lanes)]
            with code.loop(0, self.width, 8) as first:
                eights = [self._read(row, first, 8) for row in rows]
                turned = [each for four in (range(4), range(4, 8)) for each in columns([e.pick(four) for e in eights])]
                for index, each in enumerate(turned):
                    code.store(each, target + ((first + index) * TILE_CELLS + cell) * 4)

    def _prefetch_next_tile(self) -> None:
        """One row of it. While this tile is converted by head, that one is fetched by cell, as it lies in memory."""
        self.prefetch(self.row(self._cell_ahead, self._head_ahead))
        more = self._head_ahead + 1 < self.heads
        self._cell_ahead.set(more.choose(self._cell_ahead, self._cell_ahead + 1))
        self._head_ahead.set(more.choose(self._head_ahead + 1, 0))
