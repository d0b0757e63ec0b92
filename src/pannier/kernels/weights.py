"""The types of weights, and how each lies in a GGUF.

A type says how to read one block: its scales, and then its values in equal *sections*, which kernels loop over. It does
so for a row in every lane at once, and in words of four bytes. A weight is `factor * scale * (value - zero) + minimum`,
where each part of a block may have a scale and a minimum of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from pannier.kernels.code import F16, F32, I16, I32, Code, Operand, Value, vector

# Part by part, and by step: four unsigned values from weight `4 * step` on, or the float that is weight `step`.
type Values = Iterator[tuple[int, Value]]

_ONES = 0x01010101  # times a byte, that byte four times
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Block(Protocol):
    """A block of each lane's row."""

    code: Code

    def words(self, start: Operand, offset: int = 0) -> list[Value]:
        """Four of them, from the byte `start + offset` on."""

    def odd_bytes(self) -> Value:
        """The one or two that fill no word, in the low bits."""


class Scales(NamedTuple):
    factor: Value
    scales: Sequence[Value] = ()
    minima: Sequence[Value] = ()


@dataclass(frozen=True, slots=True, eq=False)
class WeightType:
    name: str  # ggml's
    block: int  # weights
    block_bytes: int
    values: Callable[[Block, Value], Values] = field(repr=False)  # of a section, given its number
    scales: Callable[[Block], Scales] | None = field(default=None, repr=False)  # none for floats
    largest: int = 0  # of its values
    zero: int = 0
    part: int = 32  # weights
    sections: int = 1
    start: Callable[[Value], Value] | None = field(default=None, repr=False)  # a section's first step, if they mingle
    has_minima: bool = False
    by_length: bool = False  # its values are floats yet, which `integer_halves` rounds
    odd_at: int = 0  # where its odd bytes are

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


def _nibbles(block: Block, offset: Operand, meaning: Callable[[Value], Value] = lambda values: values) -> Values:
    """Sixteen bytes that hold 32 values: the first sixteen low, the others high."""
    for step, words in enumerate(block.words(offset)):
        yield step, meaning(_bits(words, 0, 4))
        yield step + 4, meaning(_bits(words, 4, 4))


def _five_bits(block: Block, offset: int) -> Values:
    """A word with the fifth bit of each value, then their nibbles."""
    fifth = block.words(offset)[0]
    code = fifth.code
    for step, low in _nibbles(block, offset + 4):
        spread = fifth.view(code.bytes).pick(lane // 4 * 4 + step // 2 for lane in range(code.vector_bytes))
        wanted = code.constant(code.bytes, [1 << step % 2 * 4 + bit for bit in range(4)] * code.lanes)
        yield step, low | (spread & wanted).equals(wanted).choose(code.constant(code.bytes, 16), 0).view(code.ints)


def _all_words(block: Block, start: Operand, count: int) -> Iterator[Value]:
    for first in range(0, count, 4):
        yield from block.words(start, 4 * first)


def _f32(block: Block, section: Value) -> Values:
    return enumerate(words.view(words.code.floats) for words in _all_words(block, section * 64, 16))


def _f16(block: Block, section: Value) -> Values:
    def floats(words: Value) -> list[Value]:
        count = len(words)
        parted = words.view(words.code.words).pick([*range(0, 2 * count, 2), *range(1, 2 * count, 2)]).pinned()
        return [parted.pick(range(first, first + count)).view(vector(F16, count)).to(F32) for first in (0, count)]

    return enumerate(each for words in _all_words(block, section * 32, 8) for each in floats(words))


def _bf16(block: Block, section: Value) -> Values:
    pairs = ((words << 16, words >> 16 << 16) for words in _all_words(block, section * 32, 8))
    return enumerate(each.view(each.code.floats) for pair in pairs for each in pair)


def _q8_0(block: Block, _: Value) -> Values:
    return enumerate((words.view(words.code.bytes) + 128).view(words.type) for words in _all_words(block, 2, 8))


def _one_factor(block: Block) -> Scales:
    return Scales(_half(block.odd_bytes()))


def _factor_and_minimum(block: Block, zero: int) -> Scales:
    head = block.words(0)[0]
    factor, least = _half(head), _half(head >> 16)
    return Scales(factor, minima=[factor.times_plus(zero, least) if zero else least])


def _mxfp4_scales(block: Block) -> Scales:
    exponent = block.odd_bytes() & 255
    halved = (exponent < 2).choose(exponent + 1 << 21, exponent - 1 << 23)  # the least two are subnormal
    return Scales(halved.view(exponent.code.floats))


def _iq4_xs_scales(block: Block) -> Scales:
    head, low, _, _ = block.words(0)
    return Scales(_half(head), [(low >> 4 * part & 15 | (head >> 16 + 2 * part & 3) << 4) - 32 for part in range(8)])


def _iq4_xs(block: Block, part: Value) -> Values:
    return _nibbles(block, part * 16 + 8, _look_up(_IQ4_VALUES, 128))


def _k_scales(block: Block, zero: int) -> Scales:
    """Of Q4_K and Q5_K."""
    head, first, second, third = block.words(0)
    scales = _bytes(_bits(first, 0, 6), _bits(third, 0, 4) | _bits(first, 6, 2, to=4))
    factor, minimum_factor = _half(head), _half(head >> 16) * -1
    minima = [
        each.to(F32) * minimum_factor
        for each in _bytes(_bits(second, 0, 6), _bits(third, 4, 4) | _bits(second, 6, 2, to=4))
    ]
    if zero:
        minima = [scale.to(F32).times_plus(factor * zero, each) for scale, each in zip(scales, minima, strict=True)]
    return Scales(factor, scales, minima)


def _two_parts(block: Block, start: Value) -> Values:
    """Thirty-two bytes, with one part in their low nibbles and the next in their high ones."""
    return enumerate(_bits(words, first, 4) for first in (0, 4) for words in _all_words(block, start, 8))


def _q5_k(block: Block, half: Value) -> Values:
    fifth = [words >> (half * 4).to(I32).splat() for words in _all_words(block, 16, 8)]
    for pair in 0, 1:
        for step, low in _two_parts(block, half * 64 + (48 + 32 * pair)):
            yield 16 * pair + step, low | _bits(fifth[step % 8], 2 * pair + step // 8, 1, to=4)


def _q6_k_scales(block: Block) -> Scales:
    scales = [(words << shift).signed_shift(24) for words in block.words(192) for shift in (24, 16, 8, 0)]
    return Scales(_half(block.odd_bytes()), scales)


def _q6_k_start(section: Value) -> Value:
    return (section >> 1) * 32 + (section & 1) * 4


def _q6_k(block: Block, section: Value) -> Values:
    """Sixteen bytes of high bits serve every other part of a half."""
    high, low = section * 16 + 128, (section >> 1) * 64 + (section & 1) * 16
    for which in 0, 2, 1, 3:
        pairs = zip(block.words(low, which % 2 * 32), block.words(high), strict=True)
        for step, (nibbles, upper) in enumerate(pairs, 8 * which):
            yield step, _bits(nibbles, which // 2 * 4, 4) | _bits(upper, 2 * which, 2, to=4)


def _q4_k(block: Block, pair: Value) -> Values:
    return _two_parts(block, pair * 32 + 16)


def _q4_0(block: Block, _: Value) -> Values:
    return _nibbles(block, 2)


def _q4_1(block: Block, _: Value) -> Values:
    return _nibbles(block, 4)


def _q5_0(block: Block, _: Value) -> Values:
    return _five_bits(block, 2)


def _q5_1(block: Block, _: Value) -> Values:
    return _five_bits(block, 4)


def _iq4_nl(block: Block, _: Value) -> Values:
    return _nibbles(block, 2, _look_up(_IQ4_VALUES, 128))


def _mxfp4(block: Block, _: Value) -> Values:
    return _nibbles(block, 1, _look_up(_FP4_DOUBLED, 12))


WEIGHT_TYPES = {
    each.name: each
    for each in (
        WeightType("f32", 16, 64, _f32),
        WeightType("f16", 16, 32, _f16),
        WeightType("bf16", 16, 32, _bf16),
        WeightType("q8_0", 32, 34, _q8_0, _one_factor, largest=255, zero=128),
        WeightType("q4_0", 32, 18, _q4_0, _one_factor, largest=15, zero=8),
        WeightType("q4_1", 32, 20, _q4_1, partial(_factor_and_minimum, zero=0), largest=15, has_minima=True),
        WeightType("q5_0", 32, 22, _q5_0, _one_factor, largest=31, zero=16),
        WeightType("q5_1", 32, 24, _q5_1, partial(_factor_and_minimum, zero=16), largest=31, zero=16, has_minima=True),
        WeightType("iq4_nl", 32, 18, _iq4_nl, _one_factor, largest=255, zero=128),
        WeightType("mxfp4", 32, 17, _mxfp4, _mxfp4_scales, largest=24, zero=12),
        WeightType("iq4_xs", 256, 136, _iq4_xs, _iq4_xs_scales, largest=255, zero=128, sections=8),
        WeightType("q4_K", 256, 144, _q4_k, partial(_k_scales, zero=0), largest=15, sections=4, has_minima=True),
        WeightType(
            "q5_K", 256, 176, _q5_k, partial(_k_scales, zero=16), largest=31, zero=16, sections=2, has_minima=True
        ),
        WeightType(
            "q6_K",
            256,
            210,
            _q6_k,
            _q6_k_scales,
            largest=63,
            zero=32,
            part=16,
            sections=4,
            start=_q6_k_start,
            odd_at=208,
        ),
    )
}
