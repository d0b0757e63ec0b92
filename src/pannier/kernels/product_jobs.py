"""Dividing a product into jobs and items."""

from typing import NamedTuple

from pannier.kernels import integer_halves, layouts, product, rounding, routing, row_jobs
from pannier.kernels.arithmetic import Arithmetic, arithmetic
from pannier.kernels.compiling import Compiler
from pannier.kernels.direct_product import FEW_TOKENS, PACKED_STRETCHES, direct_product, most_tokens
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import Job, Memory, pieces, whole_lines
from pannier.kernels.weights import WeightType

_SPAN_BYTES = 17 << 10  # unpacked. It leaves half of the first cache to the inputs
_RUN_SLOTS = 256  # at most
_ITEMS_PER_THREAD = 8  # so that a thread that is held up makes the others wait little
_LEAST_ITEM_BYTES = 384 << 10  # of weights, for one token. Each item's first panel comes without having been prefetched


class Rows(NamedTuple):
    """Where rows of numbers are, and how many bytes apart."""

    address: int
    token_bytes: int
    choice_bytes: int = 0  # between those for a token's experts

    def from_token(self, token: int) -> Rows:
        return Rows(self.address + token * self.token_bytes, self.token_bytes, self.choice_bytes)


class Matrix(NamedTuple):
    address: int
    width: int
    rows: int
    row_bytes: int
    experts: int = 1
    expert_bytes: int = 0
    packed: bool = False

    @property
    def size(self) -> int:
        return self.experts * self.rows * self.row_bytes


class Batch(NamedTuple):
    inputs: Rows
    tokens: int
    choices: Rows | None = None  # of experts
    used: int = 1


class LonePass(NamedTuple):
    """A product in two jobs, which `Job.at` can move: one to other inputs, the other to other weights and outputs."""

    rounding: Job
    division: row_jobs.Division  # of the rounding
    multiplying: Job


def suits(arithmetic: Arithmetic, matrix: Matrix) -> bool:
    return matrix.rows >= product.panel_rows(arithmetic) and matrix.width % arithmetic.weights.block == 0


def has_few_tokens(arithmetic: Arithmetic, matrix: Matrix, batch: Batch) -> bool:
    """For each matrix. Experts get uneven shares, so their mean must be lower."""
    return pieces(batch.tokens * batch.used, matrix.experts) <= most_tokens(arithmetic, matrix.packed) // (
        2 if batch.choices else 1
    )


def for_batch(usual: Arithmetic, matrix: Matrix, batch: Batch) -> Arithmetic:
    """Halves become integers where that is quicker."""
    kind, instructions = usual.weights, usual.instructions
    are_halves = usual.kind == "floats" and kind.block_bytes == 2 * kind.block
    are_many = batch.tokens * batch.used >= integer_halves.FROM_TOKENS * matrix.experts
    if are_halves and are_many and instructions.byte_sums == "pairs":
        integers = arithmetic(integer_halves.as_integers(kind), instructions)
        return integers if suits(integers, matrix) else usual
    return usual


def divide(rows: int, row_bytes: int, panel: int, runs: int, run_slots: int, threads: int) -> int:
    """The rows of an item."""
    worthwhile = runs * rows * row_bytes * pieces(run_slots, 4) // (_LEAST_ITEM_BYTES * threads)
    items = threads * max(1, min(_ITEMS_PER_THREAD, worthwhile))
    panels = pieces(pieces(rows, panel), pieces(items, runs))
    # Streams that are a power of two apart would push each other out of the cache.
    return panel * (panels | 1 if run_slots <= FEW_TOKENS and panels >= 16 else panels)


def run_slots(slots: int, panels: int, tile: int, threads: int) -> int:
    """How many tokens share a panel once it is unpacked. Few rows give many threads enough items only in more runs."""
    runs = max(pieces(slots, _RUN_SLOTS // tile * tile), min(slots // 32, pieces(4 * threads, panels)))
    return tile * pieces(pieces(slots, runs), tile)


def packing_job(
    compiler: Compiler, threads: int, kind: WeightType, instructions: InstructionSet, matrix: Matrix, target: int
) -> Job:
    """For a matrix without gaps, whose rows are whole groups."""
    rows = matrix.experts * matrix.rows
    item_rows = instructions.lanes * pieces(rows // instructions.lanes, threads)
    arguments = layouts.Arguments(matrix.address, target, matrix.width // kind.block, rows, item_rows)
    kernel = compiler.address(layouts.packing, kind, instructions)
    return Job(kernel, pieces(rows, item_rows), Memory(threads, 0, 0, 0), arguments)


def jobs(
    compiler: Compiler, memory: Memory, arithmetic: Arithmetic, matrix: Matrix, batch: Batch, outputs: Rows
) -> list[Job]:
    """A batch that the shared memory is too small for goes in passes. If one token does not fit, there are no jobs."""
    arithmetic = for_batch(arithmetic, matrix, batch)
    blocks = matrix.width // arithmetic.weights.block
    direct = has_few_tokens(arithmetic, matrix, batch)
    longest = 1 if direct else max(1, _SPAN_BYTES // (4 * product.panel_rows(arithmetic) * arithmetic.vectors))
    span = pieces(blocks, pieces(blocks, longest))
    slot_bytes = pieces(blocks, span) * span * arithmetic.inputs.size
    tables = routing.ROUTE_BYTES + routing.RUN_BYTES if batch.choices else 0
    if not (room := (memory.shared_bytes - whole_lines(1)) // (batch.used * (slot_bytes + tables))):
        return []
    size, made = pieces(batch.tokens, pieces(batch.tokens, room)), []
    for first in range(0, batch.tokens, size):
        choices = batch.choices and batch.choices.from_token(first)
        part = Batch(batch.inputs.from_token(first), min(size, batch.tokens - first), choices, batch.used)
        made += _pass(compiler, memory, arithmetic, matrix, part, outputs.from_token(first), span, direct)
    return made


def lone_pass(made: list[Job]) -> LonePass | None:
    """None for the jobs of a product with experts or several passes."""
    if len(made) != 2:
        return None
    given = rounding.Arguments(*made[0].arguments)
    return LonePass(made[0], row_jobs.Division(given.slots, given.item_slots), made[1])


def _pass(
    compiler: Compiler,
    memory: Memory,
    arithmetic: Arithmetic,
    matrix: Matrix,
    batch: Batch,
    outputs: Rows,
    span: int,
    direct: bool,
) -> list[Job]:
    instructions = arithmetic.instructions
    panel = (
        instructions.lanes * (PACKED_STRETCHES if matrix.packed else 1) if direct else product.panel_rows(arithmetic)
    )
    slots, blocks, made = batch.tokens * batch.used, matrix.width // arithmetic.weights.block, []
    routes, runs, rounded = 0, 0, memory.shared
    if batch.choices:
        run_size = most_tokens(arithmetic, matrix.packed) if direct else _RUN_SLOTS
        run_count = min(slots, matrix.experts + slots // run_size)
        routes, runs = memory.shared, memory.shared + slots * routing.ROUTE_BYTES
        rounded = whole_lines(runs + slots * routing.RUN_BYTES)
        sizes = batch.tokens, batch.used, matrix.experts, matrix.rows
        sorting = routing.Arguments(
            *batch.choices[:2], *batch.inputs, *outputs, *sizes, routes, runs, run_size, run_count
        )
        made.append(Job(compiler.address(routing.routing, instructions), 1, memory, sorting))
    else:
        run_size = slots if direct else run_slots(slots, matrix.rows // panel, arithmetic.tile_tokens, memory.threads)
        run_count = pieces(slots, run_size)

    item_slots = row_jobs.divide(slots, matrix.width, memory.threads).item_rows
    kernel = compiler.address(rounding.rounding, arithmetic.inputs, instructions)
    arguments = rounding.Arguments(*batch.inputs[:2], routes, rounded, slots, blocks, span, item_slots)
    made.append(Job(kernel, pieces(slots, item_slots), memory, arguments))

    item_rows = divide(matrix.rows, matrix.row_bytes, panel, run_count, pieces(slots, run_count), memory.threads)
    row_items = pieces(matrix.rows, item_rows)
    shape = matrix.row_bytes, matrix.expert_bytes, matrix.rows, blocks, span
    division = routes, runs, run_size, item_rows, row_items
    kernel = compiler.address(direct_product if direct else product.product, arithmetic, matrix.packed)
    multiplying = product.Arguments(
        matrix.address, outputs.address, *shape, rounded, slots, outputs.token_bytes, *division
    )
    return [*made, Job(kernel, run_count * row_items, memory, multiplying)]
