"""A job is a kernel with its arguments. Its work comes in items, which threads take as they become free."""

import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pannier.kernels.code import I32, I64, LINE_BYTES, VOID, Code, Value, Variable
from pannier.kernels.instructions import InstructionSet

SCRATCH_BYTES = 768 << 10  # for each thread

# The fields of a job, in bytes. Threads write to the first, so it has a line to itself however the job is aligned.
_TAKEN, _KERNEL, _ITEMS, _THREADS, _SCRATCH, _NEXT, _ARGUMENTS = 56, 120, 128, 136, 144, 152, 160


@dataclass(frozen=True, slots=True)
class Memory:
    """What jobs may use while they run. Both addresses start a line."""

    threads: int
    scratch: int  # that of each thread follows the last one's
    shared: int  # for what one job leaves to the next, or one thread to another
    shared_bytes: int


class Job:
    """It can run any number of times, but only when all threads have left the job before it."""

    __slots__ = "_fields", "_kept", "address"

    def __init__(self, kernel: int, items: int, memory: Memory, arguments: Sequence[int], keep: object = None) -> None:
        fields = [*[0] * (_KERNEL // 8), kernel, items, memory.threads, memory.scratch, 0, *arguments]
        self._fields, self._kept = array.array("q", fields), keep  # what the arguments point to
        self.address = self._fields.buffer_info()[0]

    @property
    def kernel(self) -> int:
        return self._fields[_KERNEL // 8]

    @property
    def arguments(self) -> Sequence[int]:
        return self._fields[_ARGUMENTS // 8 :]

    def at(self, *addresses: int) -> Job:
        """A copy with these as its first arguments."""
        other = object.__new__(Job)
        other._fields, other._kept = self._fields[:], self._kept
        for index, address in enumerate(addresses, _ARGUMENTS // 8):
            other._fields[index] = address
        other.address = other._fields.buffer_info()[0]
        return other

    def follow_with(self, other: Job) -> None:
        """Have each item go on to another job, which has as many. The caller keeps that one."""
        self._fields[_NEXT // 8] = other.address


def start_kernel[A](instructions: InstructionSet, kind: Callable[..., A]) -> tuple[Code, A, Value, Value]:
    """A kernel to write, with its arguments as a named tuple of this kind, its item and its thread's scratch."""
    code = Code(instructions, I64, I64, I64)
    arguments, item, scratch = code.parameters
    count = len(kind._fields)  # type: ignore[attr-defined]
    return code, kind(*(code.load(I64, arguments + 8 * index) for index in range(count))), item, scratch


def dispatcher(instructions: InstructionSet) -> Code:
    """What each thread calls to take part in a job: `(anything, thread, threads, job)`, as ggml's custom operations."""
    code = Code(instructions, I64, I32, I32, I64)
    _, thread, threads, job = code.parameters
    items, item = code.load(I64, job + _ITEMS), Variable(thread.to(I64))
    scratch = code.load(I64, job + _SCRATCH) + item * SCRATCH_BYTES
    threads = threads.to(I64).min(code.load(I64, job + _THREADS))  # any others have no scratch
    with code.when(item < threads), code.repeat(lambda: item < items):
        link = Variable(job)
        with code.repeat(lambda: link.differs(0)):
            code.call(code.load(I64, link + _KERNEL), VOID, link + _ARGUMENTS, item, scratch)
            link.set(code.load(I64, link + _NEXT))
        item.set(count_to(code, job + _TAKEN, items) + threads)
    return code


def count_to(code: Code, counter: Value, total: Value) -> Value:
    """Count one of a known total, and give how many came before. The last leaves the counter ready for the next run."""
    before = code.count_off(counter)
    with code.when((before + 1).equals(total)):
        code.store(code.number(0), counter)
    return before


def pieces(total: int, size: int) -> int:
    return -(-total // size)


def whole_lines(size: int) -> int:
    return size + -size % LINE_BYTES
