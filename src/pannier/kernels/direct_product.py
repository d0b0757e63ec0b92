"""The product for a few tokens, whose time is that of reading the weights.

Each vector of weights is multiplied as soon as it is unpacked. Every lane has a stretch of rows to itself, so that
memory is read in a few long streams, which the processor prefetches best.
"""

from collections.abc import Sequence

from pannier.kernels.arithmetic import Arithmetic
from pannier.kernels.code import I32, LINE_BYTES, Code, Value, Variable, columns, vector
from pannier.kernels.jobs import pieces, start_kernel
from pannier.kernels.product import Arguments, item_of, output_of

FEW_TOKENS = 4
_AHEAD_BYTES = 512  # in each stream


def direct_product(arithmetic: Arithmetic) -> Code:
    """The rounded inputs must be in one span."""
    code, given, item, _ = start_kernel(arithmetic.instructions, Arguments[Value])
    weights, first_row, end_row, first_slot, slots = item_of(given, item)
    apart = (end_row - first_row) // code.lanes  # rows. If some are left over, the lanes' stretches overlap
    kind, size = arithmetic.weights, arithmetic.inputs.size
    for tokens in range(1, FEW_TOKENS + 1):
        with code.when(slots.equals(tokens)), code.loop(first_row, end_row - apart * (code.lanes - 1)) as row:
            totals = [Variable(code.constant(code.floats, 0)) for _ in range(tokens)]
            with code.loop(0, given.blocks) as block:
                source = weights + row * given.row_bytes + block * kind.block_bytes
                inputs = [given.rounded + ((first_slot + each) * given.blocks + block) * size for each in range(tokens)]
                multiplying = _Multiplying(arithmetic, source, apart * given.row_bytes, inputs, totals)
                kind.unpack(multiplying)
                multiplying.finish()
            for token, total in enumerate(totals):
                output = output_of(given, first_slot + token)
                for lane in range(code.lanes):
                    code.store(total[lane], output + (row + apart * lane) * 4)
    return code


class _Multiplying:
    """One block of each lane's row, as a type of weights sees it. Its reads are paced with prefetches."""

    def __init__(
        self, arithmetic: Arithmetic, source: Value, lane_bytes: Value, inputs: list[Value], totals: list[Variable]
    ) -> None:
        code = self._code = source.code
        self._arithmetic, self._inputs, self._totals = arithmetic, inputs, totals
        self._rows = [source + lane_bytes * lane for lane in range(code.lanes)]
        size = arithmetic.weights.block_bytes
        self._lines = [(row, offset) for offset in range(0, size, LINE_BYTES) for row in self._rows]
        self._lines_per_read = pieces(len(self._lines), size // 16)
        self._steps = arithmetic.steps // arithmetic.weights.parts
        self._open: dict[int, tuple[int, Sequence[Value | None]]] = {}  # by part: its steps so far, and their sums
        self._done = [arithmetic.no_parts(code)] * len(inputs)
        self._scales: Sequence[Value] = ()

    def read(self, offset: int) -> list[Value]:
        for _ in range(min(self._lines_per_read, len(self._lines))):
            row, line = self._lines.pop(0)
            self._code.prefetch(row + (line + _AHEAD_BYTES))
        return columns([self._code.load(vector(I32, 4), row + offset) for row in self._rows])

    def put_scales(self, factor: Value, scales: Sequence[Value] = (), minima: Sequence[Value] = ()) -> None:
        self._factor, self._scales = factor, scales
        for part, least in enumerate(minima):
            for total, each in zip(self._totals, self._numbers(self._arithmetic.inputs.sums + 4 * part), strict=True):
                total.set(least.times_plus(each, total).pinned())

    def put(self, step: int, values: Value) -> None:
        vectors = self._arithmetic.unpacked(values)
        for index, each in enumerate(vectors, step * len(vectors)):
            self._step(index, each)

    def finish(self) -> None:
        arithmetic = self._arithmetic
        for token, (total, done) in enumerate(zip(self._totals, self._done, strict=True)):
            if arithmetic.kind == "floats":
                total.set(total + done)
            else:
                factor = self._factor * self._code.everywhere(self._inputs[token] + arithmetic.inputs.factor)
                total.set(arithmetic.as_floats(done).times_plus(factor, total))

    def _step(self, step: int, weights: Value) -> None:
        arithmetic, layout, part = self._arithmetic, self._arithmetic.inputs, step // self._steps
        if part not in self._open:
            self._open[part] = 0, self._numbers(layout.starts + 4 * part) if layout.zero else [None] * len(self._inputs)
        steps, before = self._open[part]
        sums = [
            arithmetic.step(total, weights, each) for total, each in zip(before, self._numbers(4 * step), strict=True)
        ]
        self._open[part] = steps + 1, sums
        if steps + 1 == self._steps and self._scales:
            scale = arithmetic.unpacked_scale(self._scales[part])
            self._done = [arithmetic.add_part(*pair, scale).pinned() for pair in zip(self._done, sums, strict=True)]
        elif steps + 1 == self._steps:
            self._done = sums

    def _numbers(self, offset: int) -> list[Value]:
        """The four bytes at this place in each token's inputs, in every lane."""
        return [self._code.everywhere(each + offset) for each in self._inputs]
