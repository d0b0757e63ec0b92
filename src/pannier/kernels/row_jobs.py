"""Dividing rows into items, and running several jobs on an item while it is in the cache."""

from collections.abc import Sequence
from typing import NamedTuple

from pannier.kernels import row_operations
from pannier.kernels.compiling import Compiler
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import Job, Memory, pieces

_FEWEST_NUMBERS, _MOST_NUMBERS = 4096, 16384  # in an item, unless a row has more
_ITEMS_PER_THREAD = 4


class Division(NamedTuple):
    rows: int
    item_rows: int


class Spacing(NamedTuple):
    """In bytes."""

    row: int  # from one to the next
    item: int
    size: int  # from the start of the first to the end of the last


type Region = tuple[int, Spacing]  # an operand's address, and how it lies from there


class RowOperation(NamedTuple):
    name: str
    width: int
    division: Division
    first: Spacing
    second: Spacing  # the first again, if there is none
    outputs: Spacing
    epsilon: int = 0  # a float's bits


def divide(rows: int, width: int, threads: int) -> Division:
    even = pieces(rows, _ITEMS_PER_THREAD * threads)
    return Division(rows, max(1, _FEWEST_NUMBERS // width, min(even, _MOST_NUMBERS // width)))


def evenly(row_bytes: int, width: int, division: Division) -> Spacing:
    """Of floats."""
    apart = row_bytes if division.rows > 1 else 0
    return Spacing(apart, apart * division.item_rows, (division.rows - 1) * apart + 4 * width)


def job(compiler: Compiler, memory: Memory, instructions: InstructionSet, operation: RowOperation) -> Job:
    """`Job.at` gives it the addresses of both operands and of the outputs."""
    name, width, division, first, second, outputs, epsilon = operation
    arguments = row_operations.Arguments(0, 0, 0, *first[:2], *second[:2], *outputs[:2], width, *division, epsilon)
    kernel = compiler.address(row_operations.row_operation, name, instructions)
    return Job(kernel, pieces(*division), memory, arguments)


class Chain:
    """Jobs that a thread runs on one item after another, with no wait for the others in between."""

    def __init__(self) -> None:
        self._last: Job | None = None
        self._division = Division(0, 0)
        self._read, self._written = set[Region](), set[Region]()

    def add(self, job: Job, division: Division, read: Sequence[Region], written: Sequence[Region] = ()) -> bool:
        """Say whether it follows the jobs before it. If an item might need another's results, it begins a new chain."""
        last = self._last if division == self._division else None
        if last and _are_apart((*read, *written), self._written) and _are_apart(written, self._read):
            last.follow_with(job)
        else:
            last, self._division, self._read, self._written = None, division, set(), set()
        self._last = job
        self._read.update(read)
        self._written.update(written)
        return last is not None

    def end(self) -> None:
        self._last = None


def _are_apart(some: Sequence[Region], others: set[Region]) -> bool:
    """Whether any two have no byte in common, or else give each item the same ones."""
    for address, spacing in some:
        for other, other_spacing in others:
            if -other_spacing.size < other - address < spacing.size and (address != other or spacing != other_spacing):
                return False
    return True
