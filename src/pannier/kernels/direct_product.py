"""The product for a few tokens, whose time is mostly that of reading the weights.

Each vector of weights is multiplied as soon as it is unpacked. An item's rows are divided into *stretches* that are
read side by side, since the processor prefetches a few long streams best. In the file's layout, every lane has one.
"""

from collections.abc import Iterator, Sequence

from pannier.kernels.arithmetic import Arithmetic
from pannier.kernels.code import Code, Value, Variable
from pannier.kernels.jobs import pieces, start_kernel
from pannier.kernels.layouts import FileBlock, PackedBlock, block_type
from pannier.kernels.product import Arguments, item_of, output_of

FEW_TOKENS = 4
PACKED_STRETCHES = 2  # for one or two tokens. More are bound by arithmetic
_AHEAD_BYTES = 4608  # of all streams together


def most_tokens(arithmetic: Arithmetic, packed: bool) -> int:
    """For more, it pays to unpack the weights first. A block of several parts takes more registers for each token."""
    if not packed:
        return FEW_TOKENS
    return 8 if arithmetic.weights.parts == 1 else 6


def direct_product(arithmetic: Arithmetic, packed: bool) -> Code:
    """The rounded inputs must be in spans of one block."""
    code, given, item, scratch = start_kernel(arithmetic.instructions, Arguments[Value])
    weights, first_row, end_row, first_slot, slots = item_of(given, item)
    for tokens in range(1, most_tokens(arithmetic, packed) + 1):
        groups = PACKED_STRETCHES if packed and tokens <= 2 else 1
        stretches, step = (groups, code.lanes) if packed else (code.lanes, 1)
        apart = (end_row - first_row) // (stretches * step) * step  # rows. If some are left over, stretches overlap
        with code.when(slots.equals(tokens)), code.loop(first_row, end_row - apart * (stretches - 1), step) as first:
            rows = [first + apart * group for group in range(groups)]
            tiles = [_Tile(arithmetic, tokens, scratch, _AHEAD_BYTES // stretches) for _ in rows]
            with code.loop(0, given.blocks) as index:
                inputs = (given.rounded + (index * given.slots + first_slot) * arithmetic.inputs.size).pinned()
                for row, tile in zip(rows, tiles, strict=True):
                    start, lane_bytes = weights + row * given.row_bytes, apart * given.row_bytes
                    tile.add(block_type(packed)(arithmetic.weights, start, lane_bytes, index), inputs)
            for row, tile in zip(rows, tiles, strict=True):
                for token, total in enumerate(tile.totals):
                    _store(total, output_of(given, first_slot + token) + row * 4, None if packed else apart * 4)
    return code


def _store(total: Value, address: Value, lane_bytes: Value | None) -> None:
    if lane_bytes is None:
        total.code.store(total, address)
    else:
        for lane in range(len(total)):
            total.code.store(total[lane], address + lane_bytes * lane)


class _Tile:
    """The products of a row in each lane with each token, summed up a block at a time."""

    def __init__(self, arithmetic: Arithmetic, tokens: int, scratch: Value, ahead_bytes: int) -> None:
        code = self._code = scratch.code
        self._arithmetic, self._scratch, self._ahead_bytes = arithmetic, scratch, ahead_bytes
        self._part_steps = arithmetic.steps // arithmetic.weights.parts
        self.totals = [Variable(code.constant(code.floats, 0)) for _ in range(tokens)]

    def add(self, block: FileBlock | PackedBlock, inputs: Value) -> None:
        arithmetic, layout = self._arithmetic, self._arithmetic.inputs
        if not arithmetic.weights.scales:
            for total, each in zip(self.totals, self._only_part(block, inputs), strict=True):
                total.set(total + each)
            return
        factor, scales, minima = arithmetic.weights.scales(block)
        for part, least in enumerate(minima):
            for total, each in zip(self.totals, self._numbers(inputs + layout.sums + 4 * part), strict=True):
                total.set(least.times_plus(each, total).pinned())
        sums = self._scaled_parts(block, inputs, scales) if scales else self._only_part(block, inputs)
        for total, each, theirs in zip(self.totals, sums, self._numbers(inputs + layout.factor), strict=True):
            total.set(arithmetic.as_floats(each).times_plus(factor * theirs, total))

    def _only_part(self, block: FileBlock | PackedBlock, inputs: Value) -> Sequence[Value]:
        ((_, sums),) = self._parts(block, inputs, self._code.number(0))
        return sums

    def _scaled_parts(self, block: FileBlock | PackedBlock, inputs: Value, scales: Sequence[Value]) -> Sequence[Value]:
        """The sections are a real loop, so the scales wait in the scratch. Unrolled, it takes a third longer."""
        code, arithmetic = self._code, self._arithmetic
        for index, scale in enumerate(scales):
            code.store(arithmetic.unpacked_scale(scale), self._scratch + index * code.vector_bytes)
        scaled = [Variable(arithmetic.no_parts(code)) for _ in self.totals]
        with code.loop(0, arithmetic.weights.sections) as section:
            first = (self._scratch + arithmetic.first_step(section) // self._part_steps * code.vector_bytes).pinned()
            for part, sums in self._parts(block, inputs, section):
                scale = code.load(code.floats, first + part * code.vector_bytes)
                for each, total in zip(scaled, sums, strict=True):
                    each.set(arithmetic.add_part(each, total, scale).pinned())
        return scaled

    def _parts(
        self, block: FileBlock | PackedBlock, inputs: Value, section: Value
    ) -> Iterator[tuple[int, Sequence[Value]]]:
        """Each part, counted from the section's first, with its sum for each token. Prefetches are spread evenly."""
        code, arithmetic, kind = self._code, self._arithmetic, self._arithmetic.weights
        size, first_step = pieces(kind.block_bytes, kind.sections), arithmetic.first_step(section)
        lines, count = block.lines(section * size, size), arithmetic.steps // kind.sections
        values, sums = (inputs + first_step * 4).pinned(), list[Value]()
        starts = inputs + first_step // self._part_steps * 4 + arithmetic.inputs.starts
        for index, (step, weights) in enumerate(arithmetic.unpacked(block, section)):
            for line in lines[index * len(lines) // count : (index + 1) * len(lines) // count]:
                code.prefetch(line + self._ahead_bytes)
            part = step // self._part_steps
            before = sums if index % self._part_steps else self._starts(starts + 4 * part)
            pairs = zip(before, self._numbers(values + 4 * step), strict=True)
            sums = [arithmetic.step(total, weights, each) for total, each in pairs]
            if (index + 1) % self._part_steps == 0:
                yield part, sums

    def _starts(self, address: Value) -> Sequence[Value | None]:
        return list(self._numbers(address)) if self._arithmetic.inputs.zero else [None] * len(self.totals)

    def _numbers(self, address: Value) -> Iterator[Value]:
        """The four bytes at this place in the first token's inputs and in each other's, in every lane."""
        return (
            self._code.everywhere(address + self._arithmetic.inputs.size * each) for each in range(len(self.totals))
        )
