"""The kernel that sorts a batch by expert.

A *slot* is one token at one of its experts. A *run* is some slots in a row that have the same expert.
"""

from typing import NamedTuple

from pannier.kernels.code import F32, I32, I64, Code, Value, Variable
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import start_kernel

# The fields of a slot's route, which are addresses, and those of a run.
INPUT, OUTPUT, ROUTE_BYTES = 0, 8, 16
EXPERT, FIRST, COUNT, RUN_BYTES = 0, 8, 16, 24


class Arguments[N](NamedTuple):
    """Each tensor has its strides after it: from a token to the next, and from one choice of a token to the next."""

    choices: N  # of experts, as 32 bits. -1 is none
    choices_token_bytes: N
    inputs: N
    input_token_bytes: N
    input_choice_bytes: N
    outputs: N
    output_token_bytes: N
    output_choice_bytes: N
    tokens: N
    used: N  # choices of each token
    experts: N
    rows: N
    routes: N
    runs: N
    run_slots: N  # at most
    most_runs: N  # those that are not needed are made empty


def address(routes: Value, slot: Value, field: int, first: Value, stride: Value) -> Value:
    """Of a slot's inputs or outputs: by its route, or by its number where there are no routes."""
    found = Variable(first + slot * stride)
    with routes.code.when(routes.differs(0)):
        found.set(routes.code.load(I64, routes + slot * ROUTE_BYTES + field))
    return found + 0


def routing(instructions: InstructionSet) -> Code:
    code, given, _, scratch = start_kernel(instructions, Arguments[Value])

    def counter(token: Value, choice: Value) -> Value:
        """The first is that of no expert."""
        expert = code.load(I32, given.choices + token * given.choices_token_bytes + choice * 4).to(I64)
        return scratch + (expert + 1) * 8

    with code.loop(0, given.experts + 1) as index:
        code.store(code.number(0), scratch + index * 8)
    with code.loop(0, given.tokens) as token, code.loop(0, given.used) as choice:
        place = counter(token, choice)
        code.store(code.load(I64, place) + 1, place)
    _make_runs(code, given, scratch)
    with code.loop(0, given.tokens) as token, code.loop(0, given.used) as choice:
        place = counter(token, choice)
        slot = code.load(I64, place)
        code.store(slot + 1, place)
        route = given.routes + slot * ROUTE_BYTES
        output = given.outputs + token * given.output_token_bytes + choice * given.output_choice_bytes
        code.store(given.inputs + token * given.input_token_bytes + choice * given.input_choice_bytes, route + INPUT)
        code.store(output, route + OUTPUT)
        with code.when(place.equals(scratch)), code.loop(0, given.rows) as row:
            code.store(code.constant(F32, 0), output + row * 4)
    return code


def _make_runs(code: Code, given: Arguments[Value], counters: Value) -> None:
    """Each counter goes from its expert's number of slots to the first of them."""
    start, run = Variable(code.load(I64, counters)), Variable(given.runs)
    code.store(code.number(0), counters)
    with code.loop(0, given.experts) as expert:
        place = counters + (expert + 1) * 8
        stop = start + code.load(I64, place)
        code.store(start, place)
        with code.loop(start, stop, given.run_slots) as first:
            for field, value in (EXPERT, expert), (FIRST, first), (COUNT, (stop - first).min(given.run_slots)):
                code.store(value, run + field)
            run.set(run + RUN_BYTES)
        start.set(stop)
    with code.loop(run, given.runs + given.most_runs * RUN_BYTES, RUN_BYTES) as unused:
        code.store(code.number(0), unused + COUNT)
