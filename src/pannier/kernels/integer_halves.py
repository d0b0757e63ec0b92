"""Floats of 16 bits as integers of 16 bits, which AVX2 multiplies half as fast again.

Both factors are scaled, a block at a time, to the same length. A sum of products is at most the product of the lengths,
so it fits 32 bits. Measured against a block's length, that rounds less than ggml does when it makes halves of inputs.
"""

import functools
import itertools

from pannier.kernels.code import Code, Value, Variable
from pannier.kernels.weights import Block, Scales, Values, WeightType

LENGTH = 32_700
FROM_TOKENS = 32  # converting the weights takes as long as a dozen tokens
_SECTIONS = 4
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LEAST_SQUARES = 1e-36


@functools.cache
def as_integers(halves: WeightType) -> WeightType:
    """The same bytes in longer blocks. Working out a block's factor leaves its floats on the stack, for `values`."""
    size, size_bytes = _SECTIONS * halves.block, _SECTIONS * halves.block_bytes

    def places(code: Code, section: Value) -> list[Value]:
        start = (code.stack(size * code.vector_bytes) + section * (halves.block * code.vector_bytes)).pinned()
        return [start + index * code.vector_bytes for index in range(halves.block)]

    def scales(block: Block) -> Scales:
        code = block.code
        squares = [Variable(code.constant(code.floats, _LEAST_SQUARES)) for _ in range(4)]
        with code.loop(0, _SECTIONS) as section:
            floats = halves.values(block, section)
            for total, (_, each), place in zip(itertools.cycle(squares), floats, places(code, section)):
                code.store(each, place)
                total.set(each.times_plus(each, total))
        return Scales(((squares[0] + squares[1]) + (squares[2] + squares[3])).apply("sqrt") * (1 / LENGTH))

    def values(block: Block, section: Value) -> Values:
        return enumerate(block.code.load(block.code.floats, place) for place in places(block.code, section))

    return WeightType(
        halves.name, size, size_bytes, values, scales, LENGTH, part=size, sections=_SECTIONS, by_length=True
    )


def pairs(floats: Values, factor: Value) -> Values:
    """By step, two weights of each row."""
    inverse = factor.like(1) / factor
    integers = (each.times_plus(inverse, _ROUNDER).view(factor.code.ints) for _, each in floats)
    return enumerate(low & 0xFFFF | high << 16 for low, high in itertools.batched(integers, 2, strict=True))
