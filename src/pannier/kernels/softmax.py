"""A query's running softmax, as flash attention keeps it. Scores are in base two."""

import functools
import math
import operator
from dataclasses import dataclass

from pannier.kernels.code import F32, I32, Value, Variable, vector
from pannier.kernels.exponentials import LOG2_E, power_of_two, tanh
from pannier.kernels.tiling import TILE_CELLS

_NO_SCORE = -1e30  # finite, so that it can be subtracted from itself


@dataclass(frozen=True, slots=True)
class State:
    """Where a query has what it has gathered. First come the weighted values, then two vectors, then the query."""

    key_width: int
    value_width: int
    lanes: int

    @property
    def most(self) -> int:
        """The highest score so far, in every lane."""
        return 4 * self.value_width

    @property
    def total(self) -> int:
        """Of the weights, over its lanes."""
        return self.most + 4 * self.lanes

    @property
    def query(self) -> int:
        return self.total + 4 * self.lanes

    @property
    def size(self) -> int:
        return -(-(self.query + 4 * self.key_width) // 64) * 64

    def begin(self, state: Value, query: Value, scale: Value) -> None:
        code = state.code
        with code.loop(0, self.query, code.vector_bytes) as offset:
            code.store(code.constant(code.floats, 0), state + offset)
        code.store(code.constant(code.floats, _NO_SCORE), state + self.most)
        with code.loop(0, 4 * self.key_width, 32) as offset:
            scaled = code.load(vector(F32, 8), query + offset) * scale[0].splat(8)
            code.store(scaled, state + offset + self.query)

    def weigh(self, state: Value, scores: Value, seen: Value, cap: Value | None) -> None:
        """Turn a tile's scores into weights, where they are, and scale what was gathered before to match."""
        code = state.code
        places = [scores + offset for offset in range(0, 4 * TILE_CELLS, code.vector_bytes)]
        found = [code.load(code.floats, place) for place in places]
        kept = [Variable(each if cap is None else tanh(each) * cap) for each in found]
        with code.when(seen.differs(-1)):
            for index, each in enumerate(kept):
                bits = (seen >> index * code.lanes).to(I32).splat() & code.constant(code.ints, _lane_bits(code.lanes))
                each.set(bits.equals(0).choose(each.like(-math.inf), each))
        before = code.load(code.floats, state + self.most)
        most = before.max(functools.reduce(Value.max, list[Value](kept)).fold(Value.max).splat())
        weights, rescale = [power_of_two(each - most) for each in kept], power_of_two(before - most)
        for weight, place in zip(weights, places, strict=True):
            code.store(weight, place)
        total = code.load(code.floats, state + self.total).times_plus(rescale, functools.reduce(operator.add, weights))
        code.store(total, state + self.total)
        with code.when(most[0] > before[0]):
            code.store(most, state + self.most)
            for place in (state + offset for offset in range(0, self.most, code.vector_bytes)):
                code.store(code.load(code.floats, place) * rescale, place)

    def merge(self, state: Value, other: Value) -> None:
        """Add what the same query has gathered from other cells."""
        code = state.code
        ours, theirs = (code.load(code.floats, each + self.most) for each in (state, other))
        most = ours.max(theirs)
        ours, theirs = power_of_two(ours - most), power_of_two(theirs - most)
        with code.loop(0, self.query, code.vector_bytes) as offset:
            added = code.load(code.floats, other + offset) * theirs
            code.store(code.load(code.floats, state + offset).times_plus(ours, added), state + offset)
        code.store(most, state + self.most)

    def finish(self, state: Value, sink: Value, output: Value) -> None:
        """A sink is one more score, whose value is zero. A query that saw nothing gets zeros."""
        code = state.code
        before, sink = code.load(code.floats, state + self.most), sink.splat() * LOG2_E
        most = before.max(sink)
        rescale, total = power_of_two(before - most), code.load(code.floats, state + self.total).fold(operator.add)
        total = total.splat().times_plus(rescale, power_of_two(sink - most))
        factor = total.equals(0).choose(total, rescale / total)
        with code.loop(0, self.most, code.vector_bytes) as offset:
            code.store(code.load(code.floats, state + offset) * factor, output + offset)


def _lane_bits(lanes: int) -> list[int]:
    return [1 << lane for lane in range(lanes)]
