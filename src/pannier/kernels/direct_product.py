"""The product for a few tokens, whose time is mostly that of reading the weights.

Each vector of weights is multiplied as soon as it is unpacked. An item's rows are divided into *stretches* that are
read side by side, since the processor prefetches a few long streams best. In the file's layout, every lane has one.
"""

import itertools
from collections.abc import Iterator, Sequence

from pannier.kernels.arithmetic import Arithmetic
from pannier.kernels.code import Code, Value, Variable
from pannier.kernels.jobs import pieces, start_kernel
from pannier.kernels.layouts import FileBlock, PackedBlock, block_type
from pannier.kernels.product import Arguments, item_of, output_of

type Blocks = Sequence[FileBlock | PackedBlock]  # one of each group

FEW_TOKENS = 4
PACKED_STRETCHES = 2  # for a few tokens, whose inputs they share. The sums of more would not fit in the registers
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
        groups = PACKED_STRETCHES if packed and tokens <= FEW_TOKENS else 1
        stretches, step = (groups, code.lanes) if packed else (code.lanes, 1)
        apart = (end_row - first_row) // (stretches * step) * step  # rows. If some are left over, stretches overlap
        with code.when(slots.equals(tokens)), code.loop(first_row, end_row - apart * (stretches - 1), step) as first:
            rows = [first + apart * group for group in range(groups)]
            tile = _Tile(arithmetic, tokens, groups, scratch, _AHEAD_BYTES // stretches)
            with code.loop(0, given.blocks) as index:
                inputs = (given.rounded + (index * given.slots + first_slot) * arithmetic.inputs.size).pinned()
                starts, lane_bytes = [weights + row * given.row_bytes for row in rows], apart * given.row_bytes
                tile.add([block_type(packed)(arithmetic.weights, each, lane_bytes, index) for each in starts], inputs)
            for total, (token, row) in zip(tile.totals, itertools.product(range(tokens), rows), strict=True):
                _store(total, output_of(given, first_slot + token) + row * 4, None if packed else apart * 4)
    return code


def _store(total: Value, address: Value, lane_bytes: Value | None) -> None:
    if lane_bytes is None:
        total.code.store(total, address)
    else:
        for lane in range(len(total)):
            total.code.store(total[lane], address + lane_bytes * lane)


class _Tile:
    """The products of groups of rows with each token, summed up a block at a time. Sums go by token, then by group."""

    def __init__(self, arithmetic: Arithmetic, tokens: int, groups: int, scratch: Value, ahead_bytes: int) -> None:
        code = self._code = scratch.code
        self._arithmetic, self._scratch, self._ahead_bytes = arithmetic, scratch, ahead_bytes
        self._tokens, self._groups = tokens, groups
        self._part_steps = arithmetic.steps // arithmetic.weights.parts
        self.totals = [Variable(code.constant(code.floats, 0)) for _ in range(tokens * groups)]

    def add(self, blocks: Blocks, inputs: Value) -> None:
        arithmetic, layout = self._arithmetic, self._arithmetic.inputs
        if not arithmetic.weights.scales:
            for total, each in zip(self.totals, self._only_part(blocks, inputs), strict=True):
                total.set(total + each)
            return
        factors = []
        for group, block in enumerate(blocks):
            factor, scales, minima = arithmetic.weights.scales(block)
            factors.append(factor)
            for part, scale in enumerate(scales):
                self._code.store(arithmetic.unpacked_scale(scale), self._scratch + self._place(part, group))
            for part, least in enumerate(minima):
                pairs = zip(
                    self.totals[group :: self._groups], self._numbers(inputs + layout.sums + 4 * part), strict=True
                )
                for total, each in pairs:
                    total.set(least.times_plus(each, total).pinned())
        sums = self._scaled_parts(blocks, inputs) if scales else self._only_part(blocks, inputs)
        both = (ours * theirs for theirs in self._numbers(inputs + layout.factor) for ours in factors)
        for total, each, factor in zip(self.totals, sums, both, strict=True):
            total.set(arithmetic.as_floats(each).times_plus(factor, total))

    def _place(self, part: int, group: int) -> int:
        return (part * self._groups + group) * self._code.vector_bytes

    def _only_part(self, blocks: Blocks, inputs: Value) -> Sequence[Value]:
        ((_, sums),) = self._parts(blocks, inputs, self._code.number(0))
        return sums

    def _scaled_parts(self, blocks: Blocks, inputs: Value) -> Sequence[Value]:
        """The sections are a real loop, so the scales wait in the scratch. Unrolled, it takes a third longer."""
        code, arithmetic = self._code, self._arithmetic
        scaled = [Variable(arithmetic.no_parts(code)) for _ in self.totals]
        with code.loop(0, arithmetic.weights.sections) as section:
            first = (self._scratch + arithmetic.first_step(section) // self._part_steps * self._place(1, 0)).pinned()
            for part, sums in self._parts(blocks, inputs, section):
                scales = [code.load(code.floats, first + self._place(part, group)) for group in range(self._groups)]
                for each, total, scale in zip(scaled, sums, scales * self._tokens, strict=True):
                    each.set(arithmetic.add_part(each, total, scale).pinned())
        return scaled

    def _parts(self, blocks: Blocks, inputs: Value, section: Value) -> Iterator[tuple[int, Sequence[Value]]]:
        """Each part, counted from the section's first, with its sums. Prefetches are spread evenly."""
        code, arithmetic, kind = self._code, self._arithmetic, self._arithmetic.weights
        size, first_step = pieces(kind.block_bytes, kind.sections), arithmetic.first_step(section)
        lines = [
            line for each in zip(*(block.lines(section * size, size) for block in blocks), strict=True) for line in each
        ]
        count = arithmetic.steps // kind.sections
        values, sums = (inputs + first_step * 4).pinned(), list[list[Value]]()
        starts = inputs + first_step // self._part_steps * 4 + arithmetic.inputs.starts
        for index, found in enumerate(zip(*(arithmetic.unpacked(block, section) for block in blocks), strict=True)):
            for line in lines[index * len(lines) // count : (index + 1) * len(lines) // count]:
                code.prefetch(line + self._ahead_bytes)
            step, weights = found[0][0], [each for _, each in found]
            part = step // self._part_steps
            before = sums if index % self._part_steps else self._starts(starts + 4 * part)
            pairs = zip(before, self._numbers(values + 4 * step), strict=True)
            sums = [arithmetic.step(totals, weights, each) for totals, each in pairs]
            if (index + 1) % self._part_steps == 0:
                yield part, [each for of_token in sums for each in of_token]

    def _starts(self, address: Value) -> Sequence[Sequence[Value | None]]:
        starts = self._numbers(address) if self._arithmetic.inputs.zero else [None] * self._tokens
        return [[each] * self._groups for each in starts]

    def _numbers(self, address: Value) -> Iterator[Value]:
        """The four bytes at this place in the first token's inputs and in each other's, in every lane."""
        return (self._code.everywhere(address + self._arithmetic.inputs.size * each) for each in range(self._tokens))
