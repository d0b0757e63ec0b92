"""The activation of BERT's kin and of image encoders, which ggml looks up one number at a time."""

import math
from typing import Final, NamedTuple

from pannier.kernels.code import Code, Value
from pannier.kernels.compiling import Compiler
from pannier.kernels.exponentials import tanh
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import Job, Memory, pieces, start_kernel

GELU: Final = "GELU"  # ggml's name
_SLOPE = math.sqrt(2 / math.pi)
_ITEM_BYTES = 64 << 10


class Arguments[N](NamedTuple):
    inputs: N
    outputs: N  # may be the same
    size: N  # in bytes


def gelu(instructions: InstructionSet) -> Code:
    code, given, item, _ = start_kernel(instructions, Arguments[Value])
    start = item * _ITEM_BYTES
    with code.loop(start, (start + _ITEM_BYTES).min(given.size), code.vector_bytes) as offset:
        inputs = code.load(code.floats, given.inputs + offset)
        bent = tanh((inputs * inputs).times_plus(0.044715 * _SLOPE, _SLOPE) * inputs)
        code.store(bent.times_plus(0.5, 0.5) * inputs, given.outputs + offset)
    return code


def job(compiler: Compiler, memory: Memory, instructions: InstructionSet, given: Arguments[int]) -> Job | None:
    """None unless the numbers are whole vectors."""
    if given.size % (4 * instructions.lanes):
        return None
    return Job(compiler.address(gelu, instructions), pieces(given.size, _ITEM_BYTES), memory, given)
