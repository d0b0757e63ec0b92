"""The kernel for attention, in decode and prefill alike.

A tile of the KV cache is read once, and serves every token that sees it and every query head that shares its key-value
head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pannier.kernels import tile_products
from pannier.kernels.cache_tile import CacheTile
from pannier.kernels.code import F32, I32, I64, Code, Value, Variable
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import count_to, start_kernel
from pannier.kernels.softmax import State
from pannier.kernels.tiling import TILE_CELLS

SCORES_BYTES = 4 * TILE_CELLS
LISTING_BYTES = 16  # for a query that sees the tile: where its state is, and the cells that it sees
_FEW_QUERIES = 8  # for a key-value head. More make up for converting the tile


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
        work.attend(tile)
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
        own_states = self._scores + given.item_heads * queries * SCORES_BYTES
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

    def attend(self, tile: Value) -> None:
        code, given, heads = self._code, self._given, self._heads

        def cache(kind: str, width: int, start: Value, cell_bytes: Value, head_bytes: Value) -> CacheTile:
            cells = given.cells + tile * (4 * TILE_CELLS)
            first = start + self._first_head * head_bytes
            return CacheTile(kind, width, first, (cell_bytes, head_bytes), self._head_count, cells)

        keys = cache(heads.key_type, heads.key_width, given.keys, given.key_cell_bytes, given.key_head_bytes)
        values = cache(
            heads.value_type, heads.value_width, given.values, given.value_cell_bytes, given.value_head_bytes
        )
        count = self._list_queries(tile)
        with code.when(count > _FEW_QUERIES):
            self._attend_converted(keys, values, count)
        with code.when((count > 0) & (count < _FEW_QUERIES + 1)):
            self._attend_directly(keys, values, count)

    def _attend_converted(self, keys: CacheTile, values: CacheTile, count: Value) -> None:
        def scores(query: Value) -> Value:
            return self._scores + query * SCORES_BYTES

        with self._code.loop(0, self._head_count) as head:
            queries, states = partial(self._query, head), partial(self._state_of, head)
            keys.convert_turned(head, self._tile)
            tile_products.score(self._tile, keys.width, count, self._seen, queries, scores)
            self._weigh(head, count, scores)
            values.convert(head, self._tile)
            tile_products.add(self._tile, values.width, count, self._seen, scores, states)

    def _attend_directly(self, keys: CacheTile, values: CacheTile, count: Value) -> None:
        def scores(head: Value, query: Value) -> Value:
            return self._scores + (head * count + query) * SCORES_BYTES

        seen = Variable(self._code.number(0))
        with self._code.loop(0, count) as query:
            seen.set(seen | self._seen(query))
        tile_products.score_directly(keys, count, seen, self._query, scores)
        with self._code.loop(0, self._head_count) as head:
            self._weigh(head, count, partial(scores, head))
        tile_products.add_directly(values, count, seen, scores, self._state_of)

    def _weigh(self, head: Value, count: Value, scores: Callable[[Value], Value]) -> None:
        cap = _float(self._given.cap) if self._heads.capped else None
        with self._code.loop(0, count) as query:
            self._state.weigh(self._state_of(head, query), scores(query), self._seen(query), cap)

    def _seen(self, query: Value) -> Value:
        return self._code.load(I64, self._listing + query * LISTING_BYTES + 8)

    def _state_of(self, head: Value, query: Value) -> Value:
        return self._states + head * self._head_bytes + self._code.load(I64, self._listing + query * LISTING_BYTES)

    def _query(self, head: Value, query: Value) -> Value:
        return self._state_of(head, query) + self._state.query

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


def _float(bits: Value) -> Value:
    return bits.to(I32).view(F32).splat()
