"""What lies between a model's products and takes one row of numbers at a time: sums, norms and activations."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from pannier.kernels.code import F16, F32, I32, Code, Value, Variable, vector
from pannier.kernels.exponentials import LOG2_E, sigmoid
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import start_kernel

STEP = 16  # numbers, by which a row's width must divide
TO_HALVES = "CPY"

_GELU_SLOPE = 2 * LOG2_E * math.sqrt(2 / math.pi)
_FLOATS = vector(F32, STEP)

type Formula = Callable[[Value, Value], Value]  # of some numbers of both operands


class Arguments[N](NamedTuple):
    first: N
    second: N
    outputs: N
    first_row_bytes: N  # from one to the next
    first_item_bytes: N
    second_row_bytes: N
    second_item_bytes: N
    output_row_bytes: N
    output_item_bytes: N
    width: N
    rows: N
    item_rows: N
    epsilon: N  # a float's bits


class _Row(NamedTuple):
    """Of the first operand."""

    address: Value
    given: Arguments[Value]

    def mean(self, term: Callable[[Value], Value]) -> Value:
        code = self.address.code
        total = Variable(code.constant(_FLOATS, 0))
        with code.loop(0, self.given.width, STEP) as index:
            total.set(total + term(code.load(_FLOATS, self.address + index * 4)))
        return total.fold(operator.add).splat(STEP) / self.given.width.to(F32).splat(STEP)

    def normalized(self, centred: Callable[[Value], Value]) -> Formula:
        variance = self.mean(lambda numbers: centred(numbers) * centred(numbers))
        scale = variance.like(1) / (variance + self.given.epsilon.to(I32).view(F32).splat(STEP)).apply("sqrt")
        return lambda first, _: centred(first) * scale


def _norm(row: _Row) -> Formula:
    mean = row.mean(lambda numbers: numbers)
    return row.normalized(lambda numbers: numbers - mean)


def _gelu(numbers: Value) -> Value:
    return numbers * sigmoid((numbers * numbers).times_plus(0.044715 * _GELU_SLOPE, _GELU_SLOPE) * numbers)


# By ggml's names.
OPERATIONS: dict[str, Callable[[_Row], Formula]] = {
    "ADD": lambda _: operator.add,
    "MUL": lambda _: operator.mul,
    "NORM": _norm,
    "RMS_NORM": lambda row: row.normalized(lambda numbers: numbers),
    "GELU": lambda _: lambda first, _: _gelu(first),
    "GEGLU": lambda _: lambda first, second: _gelu(first) * second,
    "SWIGLU": lambda _: lambda first, second: first * sigmoid(first * LOG2_E) * second,
    TO_HALVES: lambda _: lambda first, _: first.to(F16),
}


def row_operation(name: str, instructions: InstructionSet) -> Code:
    code, given, item, _ = start_kernel(instructions, Arguments[Value])
    with code.loop(0, (given.rows - item * given.item_rows).min(given.item_rows)) as row:
        first = given.first + item * given.first_item_bytes + row * given.first_row_bytes
        second = given.second + item * given.second_item_bytes + row * given.second_row_bytes
        output = given.outputs + item * given.output_item_bytes + row * given.output_row_bytes
        formula = OPERATIONS[name](_Row(first, given))
        with code.loop(0, given.width, STEP) as index:
            results = formula(code.load(_FLOATS, first + index * 4), code.load(_FLOATS, second + index * 4))
            code.store(results, output + index * (2 if name == TO_HALVES else 4))
    return code
