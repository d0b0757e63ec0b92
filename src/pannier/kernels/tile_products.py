"""The two products of attention: queries by keys, and weights by values.

Many queries take a tile that was converted for them. A few take it straight from the cache, in the order of memory.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pannier.kernels.cache_tile import CacheTile
from pannier.kernels.code import I1, I64, Operand, Value, Variable, transposed_in_fours
from pannier.kernels.tiling import TILE_CELLS

type Place = Callable[[Value], Value]  # from a query's number in the tile's list to the address of some of its numbers
type HeadPlace = Callable[[Value, Value], Value]  # likewise, from a head's and a query's
type Seen = Callable[[Value], Value]  # from a query's number to a bit for each cell that it sees

_CELLS_AT_ONCE = 4
_CELLS_AHEAD = 8


def score(tile: Value, key_width: int, count: Value, seen: Seen, query: Place, scores: Place) -> None:
    """With a tile that was converted so that lanes are cells. Scores of cells that are not seen may be anything."""
    for queries, step in _by_registers(count):
        sources, targets, step = [*map(query, queries)], [*map(scores, queries)], min(step, TILE_CELLS)
        with tile.code.loop(*_cells_seen(_by_any(seen, queries), step), step) as cell:
            _multiply(tile, TILE_CELLS, (0, key_width), sources, targets, cell, step, add=False)


def add(tile: Value, value_width: int, count: Value, seen: Seen, weights: Place, target: Place) -> None:
    """Each query's weights times a converted tile of values."""
    for queries, step in _by_registers(count):
        sources, targets = [*map(weights, queries)], [*map(target, queries)]
        some_columns = partial(_multiply, tile, value_width, _cells_seen(_by_any(seen, queries), 4), sources, targets)
        with tile.code.loop(0, value_width - value_width % step, step) as first:
            some_columns(first, step, add=True)
        if rest := value_width % step:
            some_columns(tile.code.number(value_width - rest), rest, add=True)


def _cells_seen(bits: Value, step: int) -> tuple[Value, Value]:
    """The first cell whose bit is set, rounded down to a step, and the one after the last."""
    low, high = (bits.code.call(f"llvm.{name}.i64", I64, bits, bits.code.constant(I1, 0)) for name in ("cttz", "ctlz"))
    return low & -step, bits.like(TILE_CELLS) - high


def _by_any(seen: Seen, queries: list[Value]) -> Value:
    return functools.reduce(operator.or_, map(seen, queries))


def _by_registers(count: Value) -> Iterator[tuple[list[Value], int]]:
    """Groups of queries, each with the number of columns whose sums the registers hold."""
    for queries in _in_groups(count, (6, 4, 2, 1)):
        yield queries, count.code.lanes * min(8, 1 << (count.code.instructions.sums // len(queries)).bit_length() - 1)


def _multiply(
    tile: Value,
    width: int,
    rows: tuple[Operand, Operand],
    sources: list[Value],
    targets: list[Value],
    first: Value,
    columns: int,
    *,
    add: bool,
) -> None:
    """Some rows and columns of a tile, times the numbers at each source, into its target or added to it."""
    code = tile.code
    offsets = [first * 4 + offset for offset in range(0, 4 * columns, code.vector_bytes)]
    zeros = code.constant(code.floats, 0)
    sums = [[Variable(code.load(code.floats, each + at) if add else zeros) for at in offsets] for each in targets]
    with code.loop(*rows, 4) as four:
        for index in (four + each for each in range(4)):
            row = [code.load(code.floats, tile + offset + index * (4 * width)) for offset in offsets]
            for each, totals in zip(sources, sums, strict=True):
                number = code.everywhere(each + index * 4)
                for total, factor in zip(totals, row, strict=True):
                    total.set(factor.times_plus(number, total))
    for each, totals in zip(targets, sums, strict=True):
        for total, offset in zip(totals, offsets, strict=True):
            code.store(total, each + offset)


def score_directly(keys: CacheTile, count: Value, seen: Value, query: HeadPlace, scores: HeadPlace) -> None:
    code = keys.code
    with _by_cell_and_head(keys, seen) as (cell, head, rows):
        for queries in _in_groups(count, (3, 2, 1)):
            sources = [query(head, each) for each in queries]
            sums = [[code.constant(code.floats, 0)] * len(rows) for _ in queries]
            for first in range(0, keys.width, code.lanes):
                for index, row in enumerate(rows):
                    key = keys.read(row, first)
                    for source, totals in zip(sources, sums, strict=True):
                        totals[index] = key.times_plus(
                            code.load(code.floats, source + 4 * first), totals[index]
                        ).pinned()
            for each, totals in zip(queries, sums, strict=True):
                four = functools.reduce(operator.add, transposed_in_fours(totals)).fold(operator.add, lanes=4)
                code.store(four, scores(head, each) + cell * 4)


def add_directly(values: CacheTile, count: Value, seen: Value, weights: HeadPlace, target: HeadPlace) -> None:
    code = values.code
    with _by_cell_and_head(values, seen) as (cell, head, rows):
        for queries in _in_groups(count, (2, 1)):
            starts, targets = (
                [weights(head, each) + cell * 4 for each in queries],
                [target(head, each) for each in queries],
            )
            factors = [[code.everywhere(each + 4 * index) for index in range(len(rows))] for each in starts]
            for first in range(0, values.width, code.lanes):
                read = [values.read(row, first) for row in rows]
                for each, numbers in zip(targets, factors, strict=True):
                    total = code.load(code.floats, each + 4 * first)
                    for value, number in zip(read, numbers, strict=True):
                        total = value.times_plus(number, total)
                    code.store(total, each + 4 * first)


@contextmanager
def _by_cell_and_head(tile: CacheTile, seen: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    """A loop over the first of a few cells and a head, with the rows of those."""
    with tile.code.loop(*_cells_seen(seen, _CELLS_AT_ONCE), _CELLS_AT_ONCE) as cell:
        rows, ahead = ([tile.row(cell + first + each) for each in range(_CELLS_AT_ONCE)] for first in (0, _CELLS_AHEAD))
        with tile.code.loop(0, tile.heads) as head:
            for row in ahead:
                tile.prefetch(row + head * tile.head_bytes)
            yield cell, head, [row + head * tile.head_bytes for row in rows]


def _in_groups(count: Value, sizes: tuple[int, ...]) -> Iterator[list[Value]]:
    """For each size, a loop over groups of so many of the queries that are left."""
    done = Variable(count.like(0))
    for size in sizes:
        with count.code.repeat(lambda: count - done >= size):  # noqa: B023 (it is called within this turn)
            yield [done + each for each in range(size)]
            done.set(done + size)
