"""The kernel for attention, in decode and prefill alike.

A tile of the KV cache is converted to floats once, and then serves every token that sees it and every query head that
shares its key-value head. Keys are turned so that lanes are cells, which makes both halves the same matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pannier.kernels.code import F16, F32, I8, I32, I64, LINE_BYTES, Code, Value, Variable, columns, vector
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import count_to, start_kernel
from pannier.kernels.softmax import State
from pannier.kernels.tiling import TILE_CELLS
from pannier.kernels.weights import WEIGHT_TYPES

SCORES_BYTES = 4 * TILE_CELLS
LISTING_BYTES = 16  # for a query that sees the tile: where its state is, and the cells that it sees
_QUERIES_AT_ONCE = (6, 4, 2, 1)


def _f16(row: Value, first: Value, count: int) -> Value:
    return row.code.load(vector(F16, count), row + first * 2).to(F32)


def _q8_0(row: Value, first: Value, count: int) -> Value:
    block = row + first // 32 * 34
    factor = row.code.load(vector(F16, 1), block).to(F32).pick([0] * count)
    return row.code.load(vector(I8, count), block + first % 32 + 2).to(I32).to(F32) * factor


CACHE_TYPES: dict[str, Callable[[Value, Value, int], Value]] = {"f16": _f16, "q8_0": _q8_0}


@dataclass(frozen=True, slots=True)
class Heads:
    """What a kernel is compiled for."""

    key_type: str
    key_width: int
    value_type: str
    value_width: int
    capped: bool

    @property
    def tile_bytes(self) -> int:
        return 4 * TILE_CELLS * max(self.key_width, self.value_width)


class Arguments[N](NamedTuple):
    queries: N
    query_token_bytes: N
    query_head_bytes: N
    query_slice_bytes: N
    slice_tokens: N
    keys: N
    key_cell_bytes: N
    key_head_bytes: N
    values: N
    value_cell_bytes: N
    value_head_bytes: N
    sinks: N  # or 0
    outputs: N  # by token and head
    tokens: N
    kv_heads: N
    group: N  # query heads for each
    scale: N  # of the queries, as a float's bits
    cap: N  # likewise
    tile_count: N  # the address of it, since it changes with every step
    cells: N
    seen: N
    seen_token_bytes: N
    item_tokens: N
    item_heads: N
    splits: N  # items that share some queries, each with a part of the tiles. The last to end merges them
    split_states: N
    split_counters: N


def attention(heads: Heads, instructions: InstructionSet) -> Code:
    code, given, item, scratch = start_kernel(instructions, Arguments[Value])
    work = _Item(heads, given, item, scratch)
    work.for_each_query(work.begin)
    tiles, split = code.load(I64, given.tile_count), item % given.splits
    with code.loop(tiles * split // given.splits, tiles * (split + 1) // given.splits) as tile:
        work.attend(tile, (tile + 1).min(tiles - 1))
    before = Variable(code.number(0))
    with code.when(given.splits > 1):
        before.set(count_to(code, given.split_counters + item // given.splits * 8, given.splits))
    with code.when((before + 1).equals(given.splits)):
        work.for_each_query(lambda state, token, head: work.finish(state, token, head, split))
    return code


class _Item:
    """Some tokens at some key-value heads."""

    def __init__(self, heads: Heads, given: Arguments[Value], item: Value, scratch: Value) -> None:
        code = self._code = item.code
        self._heads, self._given, self._state = heads, given, State(heads.key_width, heads.value_width, code.lanes)
        unit, head_items = item // given.splits, (given.kv_heads + given.item_heads - 1) // given.item_heads
        self._first_head = unit % head_items * given.item_heads
        self._head_count = (given.kv_heads - self._first_head).min(given.item_heads)
        self._end_token = given.tokens - unit // head_items * given.item_tokens  # the last see most, so they go first
        self._first_token = (self._end_token - given.item_tokens).max(0)
        queries = given.item_tokens * given.group
        self._head_bytes = queries * self._state.size
        self._item_bytes = self._head_bytes * given.item_heads
        self._tile, self._scores = scratch, scratch + heads.tile_bytes
        own_states = self._scores + queries * SCORES_BYTES
        self._listing = own_states + self._item_bytes
        self._states = (given.splits > 1).choose(given.split_states + item * self._item_bytes, own_states)

    def for_each_query(self, act: Callable[[Value, Value, Value], None]) -> None:
        code, group = self._code, self._given.group
        with (
            code.loop(0, self._head_count) as index,
            code.loop(self._first_token, self._end_token) as token,
            code.loop(0, group) as member,
        ):
            state = self._states + index * self._head_bytes + self._offset(token, member)
            act(state, token, (self._first_head + index) * group + member)

    def begin(self, state: Value, token: Value, head: Value) -> None:
        given = self._given
        query = given.queries + token // given.slice_tokens * given.query_slice_bytes + head * given.query_head_bytes
        self._state.begin(state, query + token % given.slice_tokens * given.query_token_bytes, _float(given.scale))

    def finish(self, state: Value, token: Value, head: Value, split: Value) -> None:
        """Splits are merged in their own order, so the result does not depend on which ended last."""
        code, given = self._code, self._given
        first, sink = state - split * self._item_bytes, Variable(code.constant(F32, float("-inf")))
        with code.loop(1, given.splits) as other:
            self._state.merge(first, first + other * self._item_bytes)
        with code.when(given.sinks.differs(0)):
            sink.set(code.load(F32, given.sinks + head * 4))
        place = token * given.kv_heads * given.group + head
        self._state.finish(first, sink, given.outputs + place * (4 * self._heads.value_width))

    def attend(self, tile: Value, next_tile: Value) -> None:
        code, given, heads, state = self._code, self._given, self._heads, self._state
        count = self._list_queries(tile)
        cells = [given.cells + each * (4 * TILE_CELLS) for each in (tile, next_tile)]
        share = self._first_head, self._head_count, *cells
        keys = _Cache(heads.key_type, heads.key_width, given.keys, given.key_cell_bytes, given.key_head_bytes, *share)
        strides = given.value_cell_bytes, given.value_head_bytes
        values = _Cache(heads.value_type, heads.value_width, given.values, *strides, *share)
        with code.when(count > 0), code.loop(0, self._head_count) as index:
            states = self._states + index * self._head_bytes

            def state_of(query: Value) -> Value:
                return states + code.load(I64, self._listing + query * LISTING_BYTES)

            def scores_of(query: Value) -> Value:
                return self._scores + query * SCORES_BYTES

            keys.convert_turned(index, self._tile)
            self._multiply(count, lambda query: state_of(query) + state.query, heads.key_width, scores_of, TILE_CELLS)
            with code.loop(0, count) as query:
                seen = code.load(I64, self._listing + query * LISTING_BYTES + 8)
                state.weigh(state_of(query), scores_of(query), seen, _float(given.cap) if heads.capped else None)
            values.convert(index, self._tile)
            self._multiply(count, scores_of, TILE_CELLS, state_of, heads.value_width, rescale=state.rescale)

    def _offset(self, token: Value, member: Value) -> Value:
        return ((token - self._first_token) * self._given.group + member) * self._state.size

    def _list_queries(self, tile: Value) -> Value:
        code, given = self._code, self._given
        count = Variable(code.number(0))
        with code.loop(self._first_token, self._end_token) as token:
            seen = code.load(I64, given.seen + token * given.seen_token_bytes + tile * 8)
            with code.when(seen.differs(0)), code.loop(0, given.group) as member:
                code.store(self._offset(token, member), entry := self._listing + count * LISTING_BYTES)
                code.store(seen, entry + 8)
                count.set(count + 1)
        return count

    def _multiply(
        self,
        count: Value,
        source: Callable[[Value], Value],
        depth: int,
        target: Callable[[Value], Value],
        width: int,
        rescale: int = 0,
    ) -> None:
        """Each query's `depth` numbers times the tile. With `rescale`, that is added to what the target holds."""
        code, done = self._code, Variable(self._code.number(0))
        for queries in _QUERIES_AT_ONCE:
            with code.repeat(lambda: count - done >= queries):  # noqa: B023 (it is called at once)
                sources, targets = ([find(done + each) for each in range(queries)] for find in (source, target))
                step = code.lanes * min(8, 1 << (code.instructions.sums // queries).bit_length() - 1)
                with code.loop(0, width - width % step, step) as first:
                    self._multiply_columns(sources, depth, targets, width, first, step, rescale)
                if rest := width % step:
                    self._multiply_columns(sources, depth, targets, width, code.number(width - rest), rest, rescale)
                done.set(done + queries)

    def _multiply_columns(
        self, sources: list[Value], depth: int, targets: list[Value], width: int, first: Value, count: int, rescale: int
    ) -> None:
        code, floats = self._code, self._code.floats
        offsets = [first * 4 + offset for offset in range(0, 4 * count, code.vector_bytes)]

        def start(target: Value, offset: Value) -> Value:
            return code.load(floats, target + offset) * code.load(floats, target + rescale)

        sums = [
            [Variable(start(each, at) if rescale else code.constant(floats, 0)) for at in offsets] for each in targets
        ]
        with code.loop(0, depth, 4) as four:
            for index in (four + each for each in range(4)):
                row = [code.load(floats, self._tile + offset + index * (4 * width)) for offset in offsets]
                for source, totals in zip(sources, sums, strict=True):
                    number = code.load(F32, source + index * 4).splat()
                    for total, each in zip(totals, row, strict=True):
                        total.set(each.times_plus(number, total))
        for target, totals in zip(targets, sums, strict=True):
            for total, offset in zip(totals, offsets, strict=True):
                code.store(total, target + offset)


class _Cache:
    """The keys or the values of a tile. While it goes by head, the next tile is prefetched by cell, as it lies."""

    def __init__(
        self,
        kind: str,
        width: int,
        start: Value,
        cell_bytes: Value,
        head_bytes: Value,
        first_head: Value,
        heads: Value,
        cells: Value,
        next_cells: Value,
    ) -> None:
        self._code, self._read, self._width = start.code, CACHE_TYPES[kind], width
        self._start, self._cell_bytes, self._head_bytes = start + first_head * head_bytes, cell_bytes, head_bytes
        self._heads, self._cells = heads, cells
        self._size = width // WEIGHT_TYPES[kind].block * WEIGHT_TYPES[kind].block_bytes
        self._cell_ahead, self._head_ahead = Variable(next_cells), Variable(start.code.number(0))

    def convert(self, head: Value, target: Value) -> None:
        code = self._code
        with code.loop(0, TILE_CELLS) as cell:
            self._prefetch()
            row = self._row(self._cells + cell * 4, head)
            for first in range(0, self._width, code.lanes):
                code.store(
                    self._read(row, code.number(first), code.lanes), target + cell * (4 * self._width) + 4 * first
                )

    def convert_turned(self, head: Value, target: Value) -> None:
        code = self._code
        with code.loop(0, TILE_CELLS, code.lanes) as cell:
            with code.loop(0, code.lanes):
                self._prefetch()
            rows = [self._row(self._cells + (cell + lane) * 4, head) for lane in range(code.lanes)]
            with code.loop(0, self._width, 8) as first:
                eights = [self._read(row, first, 8) for row in rows]
                turned = [each for four in (range(4), range(4, 8)) for each in columns([e.pick(four) for e in eights])]
                for index, each in enumerate(turned):
                    code.store(each, target + ((first + index) * TILE_CELLS + cell) * 4)

    def _row(self, cell: Value, head: Value) -> Value:
        return self._start + self._code.load(I32, cell).to(I64) * self._cell_bytes + head * self._head_bytes

    def _prefetch(self) -> None:
        row = self._row(self._cell_ahead, self._head_ahead)
        for offset in range(0, self._size, LINE_BYTES):
            self._code.prefetch(row + offset)
        more = self._head_ahead + 1 < self._heads
        self._cell_ahead.set(more.choose(self._cell_ahead, self._cell_ahead + 4))
        self._head_ahead.set(more.choose(self._head_ahead + 1, 0))


def _float(bits: Value) -> Value:
    return bits.to(I32).view(F32).splat()
