"""The two ways in which weights lie in memory, and the kernel that packs them.

In the file, a row follows a row. Packed weights take the same bytes, but a group of rows, one for each lane, is
interleaved word by word. So a product loads its vectors as they are, where it would otherwise have to transpose them.
"""

from typing import NamedTuple

from pannier.kernels.code import I8, I16, I32, LINE_BYTES, Code, Operand, Value, columns, vector
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import start_kernel
from pannier.kernels.weights import WeightType

_ODD_TYPES = {1: I8, 2: I16}


class FileBlock:
    """A block of a first row, and those of the other lanes, each so many bytes after the last."""

    def __init__(self, kind: WeightType, first_row: Value, lane_bytes: Value, index: Value) -> None:
        self._kind, self.code, self._lane_bytes = kind, index.code, lane_bytes
        self._start = (first_row + index * kind.block_bytes).pinned()
        self._words: dict[tuple[Operand, int], list[Value]] = {}

    def words(self, start: Operand, offset: int = 0) -> list[Value]:
        """They are transposed once, however often they are asked for."""
        if (key := (start, offset)) not in self._words:
            self._words[key] = columns([self.code.load(vector(I32, 4), row + offset) for row in self._rows(start)])
        return self._words[key]

    def odd_bytes(self) -> Value:
        """Nothing beyond the block is read."""
        return self.words(self._kind.odd_at - 14)[3] >> 16 if self._kind.odd_at else self.words(0)[0]

    def lines(self, start: Value, size: int) -> list[Value]:
        """An address in each cache line, for so many bytes of every row."""
        return [row + line for line in range(0, size, LINE_BYTES) for row in self._rows(start)]

    def _rows(self, offset: Operand) -> list[Value]:
        return [self._start + offset + self._lane_bytes * lane for lane in range(self.code.lanes)]


class PackedBlock:
    """What is at some offset in a block of the file is at that offset times the lanes here."""

    def __init__(self, kind: WeightType, first_row: Value, _: Value, index: Value) -> None:
        self._kind, self.code = kind, index.code
        self._start = (first_row + index * (kind.block_bytes * index.code.lanes)).pinned()

    def words(self, start: Operand, offset: int = 0) -> list[Value]:
        first = self.address(start) + offset * self.code.lanes
        return [self.code.load(self.code.ints, first + index * self.code.vector_bytes) for index in range(4)]

    def odd_bytes(self) -> Value:
        kind = vector(_ODD_TYPES[self._kind.block_bytes % 4], self.code.lanes)
        return self.code.load(kind, self.address(self._kind.odd_at)).to(I32)

    def lines(self, start: Value, size: int) -> list[Value]:
        return [self.address(start) + line for line in range(0, size * self.code.lanes, LINE_BYTES)]

    def address(self, offset: Operand) -> Value:
        return self._start + offset * self.code.lanes


def block_type(packed: bool) -> type[FileBlock | PackedBlock]:
    return PackedBlock if packed else FileBlock


class Arguments[N](NamedTuple):
    source: N
    target: N
    blocks: N  # of a row
    rows: N  # whole groups
    item_rows: N


def packing(kind: WeightType, instructions: InstructionSet) -> Code:
    code, given, item, _ = start_kernel(instructions, Arguments[Value])
    first, row_bytes, odd = item * given.item_rows, given.blocks * kind.block_bytes, kind.block_bytes % 4
    start = 0 if kind.odd_at else odd
    end = start + kind.block_bytes - odd
    end_row = (first + given.item_rows).min(given.rows)
    with code.loop(first, end_row, code.lanes) as row, code.loop(0, given.blocks) as index:
        source = FileBlock(kind, given.source + row * row_bytes, row_bytes, index)
        target = PackedBlock(kind, given.target + row * row_bytes, row_bytes, index)
        if odd:
            code.store(source.odd_bytes().to(_ODD_TYPES[odd]), target.address(kind.odd_at))
        for offset in (min(each, end - 16) for each in range(start, end, 16)):  # the last may do some words again
            for word, values in enumerate(source.words(offset)):
                code.store(values, target.address(offset + 4 * word))
    return code
