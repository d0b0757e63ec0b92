"""The types of weights, and how each lies in a GGUF.

A type says how to read one block. It does so for a row in every lane at once, and in words of four bytes. A weight is
`factor * scale * (value - zero) + minimum`, where each part of a block may have a scale and a minimum of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pannier.kernels.code import F16, F32, I16, Code, Value, vector

_ONES = 0x01010101  # times a byte, that byte four times
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Block(Protocol):
    """A block of each row, and where what is read from it goes."""

    def read(self, offset: int) -> list[Value]:
        """Four words, from this byte on."""

    def put(self, step: int, values: Value) -> None:
        """Four unsigned values from the weight `4 * step` on, or else the float that is the weight `step`."""

    def put_scales(self, factor: Value, scales: Sequence[Value] = (), minima: Sequence[Value] = ()) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class WeightType:
    name: str  # ggml's
    block: int  # weights
    block_bytes: int
    unpack: Callable[[Block], None] = field(repr=False)
    largest: int = 0  # of its values; none for floats
    zero: int = 0
    part: int = 32  # weights
    has_minima: bool = False

    @property
    def parts(self) -> int:
        return max(1, self.block // self.part)


def _bits(words: Value, first: int, count: int, to: int = 0) -> Value:
    """Some bits of each byte, moved to another place in it."""
    return (words >> first - to if first > to else words << to - first) & _ONES * ((1 << count) - 1 << to)


def _bytes(*words: Value) -> list[Value]:
    return [word >> shift & 255 for word in words for shift in (0, 8, 16, 24)]


def _half(words: Value) -> Value:
    """The float in the low 16 bits."""
    return words.to(I16).view(vector(F16, len(words))).to(F32)


def _look_up(table: Sequence[int], zero: int) -> Callable[[Value], Value]:
    def look_up(indices: Value) -> Value:
        code: Code = indices.code
        entries = code.constant(code.bytes, [each + zero for each in table] * (code.lanes // 4))
        return code.call(code.instructions.lookup, code.bytes, entries, indices.view(code.bytes)).view(code.ints)

    return look_up


def _nibbles(block: Block, offset: int, first_step: int = 0, meaning: Callable[[Value], Value] = lambda v: v) -> None:
    """Sixteen bytes that hold 32 values: the first sixteen low, the others high."""
    for step, words in enumerate(block.read(offset), first_step):
        block.put(step, meaning(_bits(words, 0, 4)))
        block.put(step + 4, meaning(_bits(words, 4, 4)))


def _five_bits(block: Block, offset: int) -> None:
    """A word with the fifth bit of each value, then their nibbles."""
    fifth = block.read(offset)[0]
    code = fifth.code
    for index, words in enumerate(block.read(offset + 4)):
        for step in index, index + 4:
            spread = fifth.view(code.bytes).pick(lane // 4 * 4 + step // 2 for lane in range(code.vector_bytes))
            wanted = code.constant(code.bytes, [1 << step % 2 * 4 + bit for bit in range(4)] * code.lanes)
            sixteens = (spread & wanted).equals(wanted).choose(code.constant(code.bytes, 16), 0)
            block.put(step, _bits(words, step // 4 * 4, 4) | sixteens.view(code.ints))


def _f32(block: Block) -> None:
    for step in range(0, 16, 4):
        for index, words in enumerate(block.read(4 * step)):
            block.put(step + index, words.view(words.code.floats))


def _sixteen_bits(block: Block, floats: Callable[[Value], Sequence[Value]]) -> None:
    for first in 0, 8:
        for pair, words in enumerate(block.read(2 * first)):
            for step, each in enumerate(floats(words), first + 2 * pair):
                block.put(step, each)


def _f16(block: Block) -> None:
    def floats(words: Value) -> list[Value]:
        count = len(words)
        parted = words.view(words.code.words).pick([*range(0, 2 * count, 2), *range(1, 2 * count, 2)]).pinned()
        return [parted.pick(range(first, first + count)).view(vector(F16, count)).to(F32) for first in (0, count)]

    _sixteen_bits(block, floats)


def _bf16(block: Block) -> None:
    _sixteen_bits(block, lambda words: [each.view(words.code.floats) for each in (words << 16, words >> 16 << 16)])


def _q8_0(block: Block) -> None:
    block.put_scales(_half(block.read(0)[0]))
    for first in 0, 4:
        for step, words in enumerate(block.read(2 + 4 * first), first):
            block.put(step, (words.view(words.code.bytes) + 128).view(words.type))


def _q4_0(block: Block) -> None:
    block.put_scales(_half(block.read(0)[0]))
    _nibbles(block, 2)


def _q4_1(block: Block) -> None:
    head = block.read(0)[0]
    block.put_scales(_half(head), minima=[_half(head >> 16)])
    _nibbles(block, 4)


def _q5_0(block: Block) -> None:
    block.put_scales(_half(block.read(0)[0]))
    _five_bits(block, 2)


def _q5_1(block: Block) -> None:
    head = block.read(0)[0]
    factor = _half(head)
    block.put_scales(factor, minima=[factor.times_plus(16, _half(head >> 16))])
    _five_bits(block, 4)


def _iq4_nl(block: Block) -> None:
    block.put_scales(_half(block.read(0)[0]))
    _nibbles(block, 2, meaning=_look_up(_IQ4_VALUES, 128))


def _mxfp4(block: Block) -> None:
    exponent = block.read(0)[0] & 255
    halved = (exponent < 2).choose(exponent + 1 << 21, exponent - 1 << 23)  # the least two are subnormal
    block.put_scales(halved.view(exponent.code.floats))
    _nibbles(block, 1, meaning=_look_up(_FP4_DOUBLED, 12))


def _iq4_xs(block: Block) -> None:
    head, low, _, _ = block.read(0)
    scales = [(low >> 4 * part & 15 | (head >> 16 + 2 * part & 3) << 4) - 32 for part in range(8)]
    block.put_scales(_half(head), scales)
    for part in range(8):
        _nibbles(block, 8 + 16 * part, 8 * part, _look_up(_IQ4_VALUES, 128))


def _q4_k_or_q5_k(block: Block, offset: int, zero: int) -> None:
    head, first, second, third = block.read(0)
    scales = _bytes(_bits(first, 0, 6), _bits(third, 0, 4) | _bits(first, 6, 2, to=4))
    factor, minimum_factor = _half(head), _half(head >> 16) * -1
    minima = [
        each.to(F32) * minimum_factor
        for each in _bytes(_bits(second, 0, 6), _bits(third, 4, 4) | _bits(second, 6, 2, to=4))
    ]
    if zero:
        minima = [scale.to(F32).times_plus(factor * zero, each) for scale, each in zip(scales, minima, strict=True)]
    block.put_scales(factor, scales, minima)
    fifth = block.read(16) + block.read(32) if zero else []
    for pair in range(4):
        for first_step in 0, 4:
            for index, words in enumerate(block.read(offset + 32 * pair + 4 * first_step), first_step):
                for part in 2 * pair, 2 * pair + 1:
                    values = _bits(words, part % 2 * 4, 4)
                    block.put(8 * part + index, values | _bits(fifth[index], part, 1, 4) if zero else values)


def _q4_k(block: Block) -> None:
    _q4_k_or_q5_k(block, 16, zero=0)


def _q5_k(block: Block) -> None:
    _q4_k_or_q5_k(block, 48, zero=16)


def _q6_k(block: Block) -> None:
    scales = [(words << shift).signed_shift(24) for words in block.read(192) for shift in (24, 16, 8, 0)]
    block.put_scales(_half(block.read(194)[3] >> 16), scales)
    for half in 0, 1:
        for first_step in 0, 4:
            high = block.read(128 + 32 * half + 4 * first_step)
            for quarter in 0, 1:
                for index, words in enumerate(block.read(64 * half + 32 * quarter + 4 * first_step)):
                    for which in quarter, quarter + 2:
                        values = _bits(words, which // 2 * 4, 4) | _bits(high[index], 2 * which, 2, to=4)
                        block.put(32 * half + 8 * which + first_step + index, values)


WEIGHT_TYPES = {
    each.name: each
    for each in (
        WeightType("f32", 16, 64, _f32),
        WeightType("f16", 16, 32, _f16),
        WeightType("bf16", 16, 32, _bf16),
        WeightType("q8_0", 32, 34, _q8_0, largest=255, zero=128),
        WeightType("q4_0", 32, 18, _q4_0, largest=15, zero=8),
        WeightType("q4_1", 32, 20, _q4_1, largest=15, has_minima=True),
        WeightType("q5_0", 32, 22, _q5_0, largest=31, zero=16),
        WeightType("q5_1", 32, 24, _q5_1, largest=31, zero=16, has_minima=True),
        WeightType("iq4_nl", 32, 18, _iq4_nl, largest=255, zero=128),
        WeightType("mxfp4", 32, 17, _mxfp4, largest=24, zero=12),
        WeightType("iq4_xs", 256, 136, _iq4_xs, largest=255, zero=128),
        WeightType("q4_K", 256, 144, _q4_k, largest=15, has_minima=True),
        WeightType("q5_K", 256, 176, _q5_k, largest=31, zero=16, has_minima=True),
        WeightType("q6_K", 256, 210, _q6_k, largest=63, zero=32, part=16),
    )
}
