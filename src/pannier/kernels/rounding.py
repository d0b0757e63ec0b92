"""The kernel that rounds a product's inputs to integers, a block at a time."""

import operator
from typing import NamedTuple

from pannier.kernels import routing
from pannier.kernels.arithmetic import InputLayout
from pannier.kernels.code import F32, I8, I16, I32, I64, Code, Value, Variable, vector
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.integer_halves import LENGTH
from pannier.kernels.jobs import start_kernel

_LEAST = 1e-30  # a block's largest input is taken to be at least this, so that it can divide


class Arguments[N](NamedTuple):
    """The result is in spans, and within a span by slot, so that a product reads it from end to end."""

    inputs: N
    input_bytes: N  # from a slot's to the next
    routes: N  # or else 0, and slots are tokens
    rounded: N
    slots: N
    blocks: N  # of a slot
    span: N  # blocks
    item_slots: N


def rounding(layout: InputLayout, instructions: InstructionSet) -> Code:
    code, given, item, _ = start_kernel(instructions, Arguments[Value])
    first = item * given.item_slots
    with code.loop(first, (first + given.item_slots).min(given.slots)) as slot:
        source = routing.address(given.routes, slot, routing.INPUT, given.inputs, given.input_bytes)
        with code.loop(0, given.blocks, given.span) as start:
            target = given.rounded + (start * given.slots + slot * given.span) * layout.size
            with code.loop(0, (given.blocks - start).min(given.span)) as block:
                _round(layout, source + (start + block) * (4 * layout.block), target + block * layout.size)
    return code


def _round(layout: InputLayout, source: Value, target: Value) -> None:
    code = source.code
    if layout.value_bytes == 4:
        code.store(code.load(vector(I64, layout.block // 2), source), target)
        return
    inputs = code.load(vector(F32, layout.block), source)
    if layout.by_length:
        factor = _length(inputs) * (1 / LENGTH)
    else:
        factor = _largest(inputs) / (2 ** (8 * layout.value_bytes - 1) - 1)
    code.store(factor, target + layout.factor)
    inverse = (factor.like(1) / factor).splat(32)
    with code.loop(0, layout.block, 32) as first:
        values = (code.load(vector(F32, 32), source + first * 4) * inverse).apply("roundeven").to(I32)
        if layout.value_bytes == 1:
            code.store(values.to(I8), target + first)
        elif layout.by_length:
            code.store(values.to(I16), target + first * 2)
        else:  # words of weights are the even bytes of a step, and then the odd ones
            code.store(
                values.to(I16).pick(four + i for four in range(0, 32, 4) for i in (0, 2, 1, 3)), target + first * 2
            )
        for start in range(0, 32, layout.part) if layout.zero or layout.has_sums else ():
            sums = values.pick(range(start, start + layout.part)).fold(operator.add, lanes=4)
            _store_sums(layout, sums, factor, target + (first + start) // layout.part * 4)


def _largest(inputs: Value) -> Value:
    largest = inputs.apply("fabs").view(vector(I32, len(inputs))).fold(Value.max)[0]  # as integers, which keeps a NaN
    return largest.max(inputs.code.constant(F32, _LEAST).view(I32)).view(F32)


def _length(inputs: Value) -> Value:
    squares = (inputs * inputs).fold(operator.add)
    length = Variable(squares.apply("sqrt")[0])
    with inputs.code.when(((squares[0] > _LEAST) & (squares[0] < 1 / _LEAST)).equals(0)):  # they may have overflowed
        largest = _largest(inputs)
        small = inputs * (largest.like(1) / largest).splat(len(inputs))
        length.set(largest * (small * small).fold(operator.add).max(1).apply("sqrt")[0])
    return length


def _store_sums(layout: InputLayout, sums: Value, factor: Value, target: Value) -> None:
    """`sums` has those of a part's first bytes in each step, of its second bytes, and so on."""
    pairs = sums.pick((0, 2)) + sums.pick((1, 3))
    total = pairs[0] + pairs[1]
    if layout.zero:
        start = (pairs * -layout.zero).to(I16) if layout.pair_starts else total * -layout.zero
        sums.code.store(start, target + layout.starts)
    if layout.has_sums:
        sums.code.store(total.to(F32) * factor, target + layout.sums)
