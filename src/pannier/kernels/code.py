"""A small layer over llvmlite, in which a kernel reads like the Python that it is.

Python's own loops and conditions run while a kernel is written, and so unroll it. `Code.loop` and `Code.when` make
those that run in the kernel. Addresses are plain 64-bit numbers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from pannier.kernels.instructions import InstructionSet

type Type = Any  # llvmlite's
type Operand = Value | float  # a number takes the type of the value beside it, in every lane

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()
LINE_BYTES = 64
ENTRY = "kernel"


def vector(element: Type, count: int) -> Type:
    return ir.VectorType(element, count)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        operation = getattr(left.code.builder, on_floats if left.is_float else on_integers)
        return Value(left.code, operation(left.raw, left.like(right).raw))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        operation = left.code.builder.fcmp_ordered if left.is_float else left.code.builder.icmp_signed
        return Value(left.code, operation(sign, left.raw, left.like(right).raw))

    return apply


class Value:
    """A number or a vector that the kernel computes. Integers are signed, but for `>>` and `//` and `%`."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self._raw, self.type = code, raw, raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    @property
    def raw(self) -> Any:
        return self._raw

    @property
    def element(self) -> Type:
        return getattr(self.type, "element", self.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def __len__(self) -> int:
        return int(self.type.count)

    def __getitem__(self, lane: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(lane)))

    def like(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.code.constant(self.type, operand)

    def view(self, kind: Type) -> Value:
        """The same bits as another type."""
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def to(self, element: Type) -> Value:
        """The same numbers as another type."""
        kind = vector(element, len(self)) if isinstance(self.type, ir.VectorType) else element
        if isinstance(element, ir.IntType):
            name = "fptosi" if self.is_float else "sext" if element.width > self.element.width else "trunc"
        else:
            name = "sitofp" if not self.is_float else "fptrunc" if element == F16 else "fpext"
        return Value(self.code, getattr(self.code.builder, name)(self.raw, kind))

    def pick(self, lanes: Iterable[int], more: Value | None = None) -> Value:
        """A vector of these lanes. Those of `more` are counted after its own."""
        order = list(lanes)
        mine = self.raw
        picked = self.code.builder.shuffle_vector(
            mine, mine if more is None else more.raw, vector(I32, len(order))(order)
        )
        return Value(self.code, picked)

    def splat(self, count: int = 0) -> Value:
        """In every lane of a vector, or so many times."""
        return self.view(vector(self.element, 1)).pick([0] * (count or self.code.lanes))

    def choose(self, if_true: Value, otherwise: Operand) -> Value:
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, if_true.like(otherwise).raw))

    def min(self, other: Operand) -> Value:
        return (self < other).choose(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).choose(self, other)

    def times_plus(self, factor: Operand, term: Operand) -> Value:
        return self.apply("fma", self.like(factor), self.like(term))

    def apply(self, intrinsic: str, *others: Value) -> Value:
        """One of LLVM's functions on vectors of floats, such as `fabs`."""
        return self.code.call(f"llvm.{intrinsic}.v{len(self)}f32", self.type, self, *others)

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine its halves until so many lanes are left."""
        if (half := len(self) // 2) < lanes:
            return self
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).fold(combine, lanes)

    def pinned(self) -> Value:
        """The same value, which LLVM must compute here. It would reorder a long sum until the registers ran out."""
        register = self.code.instructions.register if isinstance(self.type, ir.VectorType) else "r"
        shape = ir.FunctionType(self.type, [self.type])
        return Value(self.code, self.code.builder.asm(shape, "", f"={register},0", [self.raw], side_effect=True))


class Variable(Value):
    """A value that a loop or a condition can change. Each use reads it anew."""

    def __init__(self, first: Value) -> None:
        super().__init__(first.code, first.raw)
        self._place = first.code.variables.alloca(first.type)
        self.set(first)

    @property
    def raw(self) -> Any:
        return self.code.builder.load(self._place, typ=self.type)

    def set(self, value: Operand) -> None:
        self.code.builder.store(self.like(value).raw, self._place)


class Code:
    """One function that is being written."""

    def __init__(self, instructions: InstructionSet, *parameters: Type) -> None:
        self.instructions, self.lanes, self.vector_bytes = instructions, instructions.lanes, 4 * instructions.lanes
        self.floats, self.ints = vector(F32, self.lanes), vector(I32, self.lanes)
        self.words, self.bytes = vector(I16, 2 * self.lanes), vector(I8, 4 * self.lanes)
        self._function = ir.Function(ir.Module(), ir.FunctionType(VOID, parameters), ENTRY)
        self._function.attributes.add("nounwind")
        self.variables, self.builder = (ir.IRBuilder(self._function.append_basic_block()) for _ in range(2))
        self._stacks: dict[int, Value] = {}
        self.parameters = [Value(self, each) for each in self._function.args]

    def finish(self) -> str:
        """Its LLVM assembly."""
        self.builder.ret_void()
        self.variables.branch(self._function.blocks[1])
        return str(self._function.module)

    def stack(self, size: int) -> Value:
        """The address of so many bytes. Asking for that size again gives the same ones."""
        if size not in self._stacks:
            place = self.variables.alloca(vector(I8, LINE_BYTES), size // LINE_BYTES)
            self._stacks[size] = Value(self, self.variables.ptrtoint(place, I64))
        return self._stacks[size]

    def constant(self, kind: Type, value: float | list[int]) -> Value:
        return Value(self, kind(value))

    def number(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def load(self, kind: Type, address: Value) -> Value:
        return Value(self, self.builder.load(self._pointer(address), typ=kind, align=1))

    def everywhere(self, address: Value) -> Value:
        """Four bytes in every lane, as floats."""
        return self.load(F32, address).splat()

    def store(self, value: Value, address: Value) -> None:
        self.builder.store(value.raw, self._pointer(address), align=1)

    def prefetch(self, address: Value) -> None:
        """It is no fault if nothing is there."""
        flags = (self.constant(I32, each) for each in (0, 3, 1))  # to read, into every cache, as data
        self.call("llvm.prefetch.p0", VOID, Value(self, self._pointer(address)), *flags)

    def count_off(self, address: Value) -> Value:
        """Add one to a counter that threads share, and give its value before."""
        return Value(self, self.builder.atomic_rmw("add", self._pointer(address), I64(1), "acq_rel"))

    def call(self, function: str | Value, result: Type, *arguments: Value) -> Value:
        """An intrinsic by its name, or a function by its address."""
        shape, module = ir.FunctionType(result, [each.type for each in arguments]), self._function.module
        if isinstance(function, str):
            callee = module.globals.get(function) or ir.Function(module, shape, function)
        else:
            callee = self.builder.inttoptr(function.raw, shape.as_pointer())
        return Value(self, self.builder.call(callee, [each.raw for each in arguments]))

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Like `while`."""
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Like `for` over a `range`."""
        index = Variable(self.number(start))
        with self.repeat(lambda: index < stop):
            yield Value(self, index.raw)
            index.set(index + step)

    def _pointer(self, address: Value) -> Any:
        return self.builder.inttoptr(address.raw, POINTER)


def transposed_in_fours(rows: list[Value]) -> list[Value]:
    """Four vectors, with each square of four by four turned over. Shuffles within 128 bits are quick."""
    count = len(rows[0])

    def mix(first: Value, second: Value, *lanes: int) -> Value:
        order = [four + lane % 4 + lane // 4 * count for four in range(0, count, 4) for lane in lanes]
        return first.pick(order, second)

    a, b, c, d = rows
    halves = [(mix(a, b, *lanes), mix(c, d, *lanes)) for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, *lanes) for pair in halves for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))]


def columns(fours: list[Value]) -> list[Value]:
    """Given four numbers for each lane, four vectors: of the first numbers, of the second, and so on."""

    def joined(parts: list[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
        return low.pick(range(2 * len(low)), high)

    return transposed_in_fours([joined(fours[first::4]) for first in range(4)])
