"""The two products of attention: queries by keys, and weights by values.

Many queries take a tile that was converted for them. A few take it straight from the cache, in the order of memory.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pannier.kernels.cache_tile import CacheTile
from pannier.kernels.code import Value, Variable, transposed_in_fours
from pannier.kernels.tiling import TILE_CELLS

type Place = Callable[[Value], Value]  # from a query's number in the tile's list to the address of some of its numbers
type HeadPlace = Callable[[Value, Value], Value]  # likewise, from a head's and a query's

_CELLS_AT_ONCE = 4
_CELLS_AHEAD = 8


def multiply(tile: Value, depth: int, width: int, count: Value, source: Place, target: Place, *, add: bool) -> None:
    """Each query's `depth` numbers times a converted tile, into its target or added to it."""
    code = tile.code

    def some_columns(sources: list[Value], targets: list[Value], first: Value, columns: int) -> None:
        offsets = [first * 4 + offset for offset in range(0, 4 * columns, code.vector_bytes)]
        zeros = code.constant(code.floats, 0)
        sums = [[Variable(code.load(code.floats, each + at) if add else zeros) for at in offsets] for each in targets]
        with code.loop(0, depth, 4) as four:
            for index in (four + each for each in range(4)):
                row = [code.load(code.floats, tile + offset + index * (4 * width)) for offset in offsets]
                for each, totals in zip(sources, sums, strict=True):
                    number = code.everywhere(each + index * 4)
                    for total, factor in zip(totals, row, strict=True):
                        total.set(factor.times_plus(number, total))
        for each, totals in zip(targets, sums, strict=True):
            for total, offset in zip(totals, offsets, strict=True):
                code.store(total, each + offset)

    for queries in _in_groups(count, (6, 4, 2, 1)):
        sources, targets = [*map(source, queries)], [*map(target, queries)]
        step = code.lanes * min(8, 1 << (code.instructions.sums // len(queries)).bit_length() - 1)
        with code.loop(0, width - width % step, step) as first:
            some_columns(sources, targets, first, step)
        if rest := width % step:
            some_columns(sources, targets, code.number(width - rest), rest)


def score_directly(keys: CacheTile, count: Value, query: HeadPlace, scores: HeadPlace) -> None:
    code = keys.code
    with _by_cell_and_head(keys) as (cell, head, rows):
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


def add_directly(values: CacheTile, count: Value, weights: HeadPlace, target: HeadPlace) -> None:
    code = values.code
    with _by_cell_and_head(values) as (cell, head, rows):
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
def _by_cell_and_head(tile: CacheTile) -> Iterator[tuple[Value, Value, list[Value]]]:
    """A loop over the first of a few cells and a head, with the rows of those."""
    with tile.code.loop(0, TILE_CELLS, _CELLS_AT_ONCE) as cell:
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
