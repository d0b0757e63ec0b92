"""The product of weights and the rounded inputs of many tokens.

A *panel* of rows is unpacked into the first cache, a *span* of blocks at a time, and there it serves every token.
Meanwhile the next panel is prefetched at an even pace, so memory never rests.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pannier.kernels import integer_halves, routing
from pannier.kernels.arithmetic import Arithmetic
from pannier.kernels.code import F32, I64, LINE_BYTES, Code, Value, Variable, vector
from pannier.kernels.jobs import start_kernel
from pannier.kernels.layouts import block_type

UNPACKED_BYTES = 48 << 10  # the most that a span takes. A run's sums follow it in the scratch


class Arguments[N](NamedTuple):
    weights: N
    outputs: N
    row_bytes: N
    expert_bytes: N
    rows: N  # at least a panel
    blocks: N  # of a row
    span: N
    rounded: N
    slots: N
    output_bytes: N  # from a slot's to the next
    routes: N  # both 0 without experts
    runs: N
    run_slots: N  # without experts
    item_rows: N
    row_items: N  # for each run


def panel_rows(arithmetic: Arithmetic) -> int:
    return arithmetic.instructions.groups * arithmetic.instructions.lanes


def item_of(given: Arguments[Value], item: Value) -> tuple[Value, Value, Value, Value, Value]:
    """An item's matrix, its first row and their end, and its first slot and their number."""
    code, run, first_row = item.code, item // given.row_items, item % given.row_items * given.item_rows
    weights, first = Variable(given.weights), Variable(run * given.run_slots)
    count = Variable((given.slots - first).min(given.run_slots))
    with code.when(given.runs.differs(0)):
        place = given.runs + run * routing.RUN_BYTES
        weights.set(weights + code.load(I64, place + routing.EXPERT) * given.expert_bytes)
        first.set(code.load(I64, place + routing.FIRST))
        count.set(code.load(I64, place + routing.COUNT))
    return weights, first_row, (first_row + given.item_rows).min(given.rows), first, count


def output_of(given: Arguments[Value], slot: Value) -> Value:
    return routing.address(given.routes, slot, routing.OUTPUT, given.outputs, given.output_bytes)


def product(arithmetic: Arithmetic, packed: bool) -> Code:
    code, given, item, scratch = start_kernel(arithmetic.instructions, Arguments[Value])
    weights, first_row, end_row, first, count = item_of(given, item)
    size = panel_rows(arithmetic)
    with code.when(count > 0), code.loop(first_row, end_row, size) as next_row:
        row = next_row.min(given.rows - size)  # a last panel that is short does some rows again
        panel = _Panel(arithmetic, packed, given, weights + row * given.row_bytes, count, scratch)
        with code.loop(0, given.blocks, given.span) as start:
            blocks = (given.blocks - start).min(given.span)
            panel.unpack(start, blocks)
            panel.multiply(given.rounded + (start * given.slots + first * given.span) * arithmetic.inputs.size, blocks)
        with code.loop(0, count) as index:
            output = output_of(given, first + index)
            code.store(code.load(vector(F32, size), panel.sums + index * (4 * size)), output + row * 4)
    return code


class _Panel:
    def __init__(
        self,
        arithmetic: Arithmetic,
        packed: bool,
        given: Arguments[Value],
        weights: Value,
        slots: Value,
        scratch: Value,
    ) -> None:
        code = self._code = weights.code
        self._arithmetic, self._given, self._weights, self._slots = arithmetic, given, weights, slots
        self._block_type, self._unpacked, self.sums = block_type(packed), scratch, scratch + UNPACKED_BYTES
        self._groups, self._rows = arithmetic.instructions.groups, panel_rows(arithmetic)
        self._group_bytes = arithmetic.vectors * code.vector_bytes
        with code.loop(0, slots) as index:
            code.store(code.constant(vector(F32, self._rows), 0), self.sums + index * (4 * self._rows))

        # Half of the next panel is prefetched while this one is unpacked, and half while it is multiplied.
        self._ahead = Variable(weights + given.row_bytes * self._rows)
        self._block_share = self._rows * arithmetic.weights.block_bytes // 2
        part_share = self._block_share // arithmetic.weights.parts
        tiles = (slots + (arithmetic.tile_tokens - 1)) // arithmetic.tile_tokens
        self._part_pace = code.number(part_share) // tiles
        fewest_tiles = integer_halves.FROM_TOKENS // arithmetic.tile_tokens if arithmetic.weights.by_length else 1
        self._fastest_pace = part_share // fewest_tiles

    def unpack(self, start: Value, blocks: Value) -> None:
        code, arithmetic, kind = self._code, self._arithmetic, self._arithmetic.weights
        row_bytes, share = self._given.row_bytes, self._block_share // self._groups // kind.sections
        with code.loop(0, self._groups) as group, code.loop(0, blocks) as index:
            block = self._block_type(kind, self._weights + group * code.lanes * row_bytes, row_bytes, start + index)
            target = (self._unpacked + (index * self._groups + group) * self._group_bytes).pinned()
            factor = None
            if kind.scales:
                factor, scales, minima = kind.scales(block)
                self._store([*map(arithmetic.unpacked_scale, scales), *minima, factor], target, arithmetic.scales)
            with code.loop(0, kind.sections) as section:
                lines = list(range(0, share, LINE_BYTES))
                place = target + arithmetic.first_step(section) * code.vector_bytes
                for step, values in arithmetic.unpacked(block, section, factor):
                    if lines:
                        code.prefetch(self._ahead + lines.pop(0))
                    self._store([values], place, step)
                self._ahead.set(self._ahead + share)

    def _store(self, vectors: list[Value], start: Value, first: int) -> None:
        for index, each in enumerate(vectors, first):
            self._code.store(each, start + index * self._code.vector_bytes)

    def multiply(self, inputs: Value, blocks: Value) -> None:
        """A tile of tokens at a time, and then those that are left."""
        code, most = self._code, self._arithmetic.tile_tokens
        stride, left = self._given.span * self._arithmetic.inputs.size, self._slots % most

        def tile(first: Value, tokens: int) -> None:
            starts = [inputs + (first + token) * stride for token in range(tokens)]
            self._inputs_ahead = Variable(starts[-1] + stride)  # the next tile's
            self._tile(starts, blocks, self.sums + first * (4 * self._rows))

        with code.loop(0, self._slots - left, most) as first:
            tile(first, most)
        for tokens in range(1, most):
            with code.when(left.equals(tokens)):
                tile(self._slots - tokens, tokens)

    def _tile(self, inputs: list[Value], blocks: Value, sums: Value) -> None:
        code, arithmetic = self._code, self._arithmetic
        places = [sums + index * code.vector_bytes for index in range(len(inputs) * self._groups)]
        totals = [Variable(code.load(code.floats, place)) for place in places]  # by token, then by group
        with code.loop(0, blocks) as block:
            start = self._unpacked + block * (self._groups * self._group_bytes)
            weights = [start + group * self._group_bytes for group in range(self._groups)]
            tokens = [(each + block * arithmetic.inputs.size).pinned() for each in inputs]
            results = self._block(weights, tokens, totals)
            for total, result in zip(totals, results, strict=True):
                total.set(result)
        for total, place in zip(totals, places, strict=True):
            code.store(total, place)

    def _block(self, weights: list[Value], tokens: list[Value], totals: Sequence[Value]) -> list[Value]:
        """The totals with a block's products added."""
        code, arithmetic, layout = self._code, self._arithmetic, self._arithmetic.inputs
        if arithmetic.kind == "floats":
            if len(totals) >= 8:
                return self._part(weights, tokens, code.number(0), totals)
            # Too few to hide how long each addition takes, so a block starts afresh and overlaps with the next.
            sums = self._part(weights, tokens, code.number(0), [None] * len(totals))
            return [total + each for total, each in zip(totals, sums, strict=True)]

        def part_sums(part: Value) -> list[Value]:
            starts = [
                self._code.everywhere(each + part * 4 + layout.starts) if layout.zero else None for each in tokens
            ]
            return self._part(weights, tokens, part, [start for start in starts for _ in weights])

        if arithmetic.weights.parts == 1:
            sums = part_sums(code.number(0))
        else:
            sums = parts = [Variable(arithmetic.no_parts(code)) for _ in totals]  # type: ignore[assignment]
            with code.loop(0, arithmetic.weights.parts) as part:
                found = part_sums(part)
                scales = self._vectors(weights, part + arithmetic.scales) * len(tokens)
                for each, total, scale in zip(parts, found, scales, strict=True):
                    each.set(arithmetic.add_part(each, total, scale))
        factors = self._pairs(weights, arithmetic.factor, tokens, layout.factor)
        totals = [
            arithmetic.as_floats(each).times_plus(ours * theirs, total)
            for each, (ours, theirs), total in zip(sums, factors, totals, strict=True)
        ]
        for index in range(arithmetic.weights.parts if layout.has_sums else 0):
            pairs = self._pairs(weights, arithmetic.minima + index, tokens, layout.sums + 4 * index)
            totals = [
                least.times_plus(each, total).pinned() for (least, each), total in zip(pairs, totals, strict=True)
            ]
        return totals

    def _part(
        self, weights: list[Value], tokens: list[Value], part: Value, starts: Sequence[Value | None]
    ) -> list[Value]:
        code, arithmetic, groups = self._code, self._arithmetic, self._groups
        steps = arithmetic.steps // arithmetic.weights.parts
        inputs_share = len(tokens) * arithmetic.inputs.size // arithmetic.weights.parts
        wanted = [self._ahead + offset for offset in range(0, self._fastest_pace, LINE_BYTES)]
        if arithmetic.weights.block > 32:  # with shorter blocks this costs more than it gains
            wanted += [self._inputs_ahead + offset for offset in range(0, inputs_share, LINE_BYTES)]
        weights = [each + part * (steps * code.vector_bytes) for each in weights]
        tokens = [each + part * (4 * steps) for each in tokens]
        before, sums = list(starts), list[Value]()
        for step in range(steps):
            for address in wanted[step::steps]:
                code.prefetch(address)
            vectors, sums = self._vectors(weights, step), []
            for index, token in enumerate(tokens):
                inputs = self._code.everywhere(token + 4 * step)
                sums += arithmetic.step(before[index * groups : (index + 1) * groups], vectors, inputs)
            before = list(sums)
        self._ahead.set(self._ahead + self._part_pace)
        self._inputs_ahead.set(self._inputs_ahead + inputs_share)
        return sums

    def _pairs(self, weights: list[Value], index: int, tokens: list[Value], offset: int) -> list[tuple[Value, Value]]:
        """A vector of each group with a number of each token."""
        vectors = self._vectors(weights, index)
        numbers = [self._code.everywhere(token + offset) for token in tokens]
        return [(each, number) for number in numbers for each in vectors]

    def _vectors(self, weights: list[Value], index: Value | int) -> list[Value]:
        return [self._code.load(self._code.floats, each + index * self._code.vector_bytes) for each in weights]
