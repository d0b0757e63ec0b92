"""How a type of weights is multiplied with an instruction set, and how both factors lie in memory for that.

Lanes are rows. A *step* multiplies one vector of weights by four bytes of a token's inputs, which go to every lane.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pannier.kernels import integer_halves
from pannier.kernels.code import F32, I16, I32, Code, Value
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.weights import Block, WeightType

_WORD_LIMIT = 2**15 - 1


@dataclass(frozen=True, slots=True)
class InputLayout:
    """A block of one token's rounded inputs: the values, then what each part has beside them, then the factor."""

    block: int
    part: int
    value_bytes: int  # 4 for floats, which are only copied
    zero: int  # of the weights. Each part's sum starts at what takes it out again
    pair_starts: bool  # two starts of 16 bits, rather than one of 32
    has_sums: bool  # for the weights' minima
    by_length: bool  # a block is scaled by its length, and not by its largest input

    @property
    def starts(self) -> int:
        return self.block * self.value_bytes

    @property
    def sums(self) -> int:
        return self.starts + (4 * self.block // self.part if self.zero else 0)

    @property
    def factor(self) -> int:
        return self.sums + (4 * self.block // self.part if self.has_sums else 0)

    @property
    def size(self) -> int:
        return self.factor + (4 if self.value_bytes < 4 else 0)


@dataclass(frozen=True, slots=True, eq=False)
class Arithmetic:
    """`pairs` sums products of bytes in 16 bits, for a whole part. Weights too large for that become `words`."""

    weights: WeightType
    instructions: InstructionSet
    kind: Literal["floats", "pairs", "words", "unsigned", "signed"]
    inputs: InputLayout

    @property
    def steps(self) -> int:
        """In a block. Its unpacked form has a vector for each, then the scales, the minima and the factor."""
        return self.weights.block * self.inputs.value_bytes // 4

    @property
    def scales(self) -> int:
        return self.steps

    @property
    def minima(self) -> int:
        return self.scales + (self.weights.parts if self.weights.parts > 1 else 0)

    @property
    def factor(self) -> int:
        return self.minima + (self.weights.parts if self.weights.has_minima else 0)

    @property
    def vectors(self) -> int:
        return self.factor + (self.kind != "floats")

    @property
    def tile_tokens(self) -> int:
        """As many as the registers have sums for."""
        return 4 if self.kind in ("pairs", "words", "signed") else 6

    def first_step(self, section: Value) -> Value:
        kind = self.weights
        return kind.start(section) * self.inputs.value_bytes if kind.start else section * (self.steps // kind.sections)

    def unpacked(self, block: Block, section: Value, factor: Value | None = None) -> Iterator[tuple[int, Value]]:
        """The vectors of a section, each with its step as counted from the section's first."""
        if self.weights.by_length:
            assert factor is not None
            yield from integer_halves.pairs(self.weights.values(block, section), factor)
            return
        for index, values in self.weights.values(block, section):
            vectors = self._vectors(values)
            yield from enumerate(vectors, index * len(vectors))

    def _vectors(self, values: Value) -> list[Value]:
        """The steps for four unsigned values, or for a float."""
        code = values.code
        if self.kind in ("floats", "pairs", "unsigned"):
            return [values]
        signed = values.view(code.bytes) - self.weights.zero
        if self.kind == "signed":
            return [signed]
        words = signed.view(code.words)
        return [(words << 8).signed_shift(8), words.signed_shift(8)]

    def unpacked_scale(self, scale: Value) -> Value:
        if self.kind != "pairs":
            return scale.to(F32)
        return scale.view(scale.code.words).pick(lane // 2 * 2 for lane in range(2 * len(scale)))

    def step(self, totals: Sequence[Value | None], weights: Sequence[Value], inputs: Value) -> list[Value]:
        """Add a step's products to a part's sum for each group, if it has one yet. Any type of vector will do."""
        code, intrinsic, groups = inputs.code, self.instructions.byte_product, zip(totals, weights, strict=True)
        match self.kind:
            case "floats":
                return [each * inputs if total is None else each.times_plus(inputs, total) for total, each in groups]
            case "pairs":
                made = [
                    code.call(intrinsic, code.words, each.view(code.bytes), inputs.view(code.bytes)) for each in weights
                ]
            case "words":
                made = [_pairs_of_words(each, inputs) for each in weights]
            case _:
                starts = [code.constant(code.ints, 0) if total is None else total.view(code.ints) for total in totals]
                return [
                    code.call(intrinsic, code.ints, start, each.view(code.bytes), inputs.view(code.bytes))
                    for start, each in zip(starts, weights, strict=True)
                ]
        made = [each.pinned() for each in made]  # Zen 3 is quickest with the additions after all multiplications
        return [
            each if total is None else (each + total.view(each.type)).pinned()
            for total, each in zip(totals, made, strict=True)
        ]

    def no_parts(self, code: Code) -> Value:
        return code.constant(code.ints if self.kind == "pairs" else code.floats, 0)

    def add_part(self, parts: Value, total: Value, scale: Value) -> Value:
        if self.kind == "pairs":
            return parts + _pairs_of_words(total, scale)
        return total.to(F32).times_plus(scale, parts)

    def as_floats(self, total: Value) -> Value:
        """The sum of a block's parts, or of its only one."""
        if total.element == I16:
            total = _pairs_of_words(total, total.like(1))
        return total.to(F32) if total.element == I32 else total


def _pairs_of_words(first: Value, second: Value) -> Value:
    code = first.code
    return code.call("llvm.x86.avx2.pmadd.wd", code.ints, first.view(code.words), second.view(code.words))


@functools.cache
def arithmetic(weights: WeightType, instructions: InstructionSet) -> Arithmetic:
    kind: Literal["floats", "pairs", "words", "unsigned", "signed"] = instructions.byte_sums
    if not weights.largest:
        kind = "floats"
    elif kind == "pairs" and max(weights.zero, weights.largest - weights.zero) * 127 * weights.part // 2 > _WORD_LIMIT:
        kind = "words"
    value_bytes = {"floats": 4, "words": 2}.get(kind, 1)
    zero = weights.zero if kind in ("pairs", "unsigned") else 0
    part = min(weights.part, weights.block)
    inputs = InputLayout(weights.block, part, value_bytes, zero, kind == "pairs", weights.has_minima, weights.by_length)
    return Arithmetic(weights, instructions, kind, inputs)
