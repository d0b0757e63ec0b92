"""Turning the nodes of one graph into jobs for the kernels, as far as they can take them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal

from pannier.engine.llama import graphs, operations
from pannier.engine.llama.graphs import Builder, Tensor, Work
from pannier.engine.llama.names import operation_named
from pannier.engine.llama.operations import Sight
from pannier.kernels import attention_jobs, instructions, jobs, product_jobs, row_jobs
from pannier.kernels.arithmetic import arithmetic
from pannier.kernels.attention import Heads
from pannier.kernels.compiling import Compiler
from pannier.kernels.direct_product import FEW_TOKENS
from pannier.kernels.jobs import Job, Memory
from pannier.kernels.product_jobs import LonePass, Matrix
from pannier.kernels.row_jobs import Chain, Division, Region, RowOperation, Spacing
from pannier.kernels.tiling import Tiles
from pannier.kernels.weights import WeightType

type Subject = WeightType | Heads | Literal["row operations"]
# Whether to use the kernel for it, given whether the tokens are few.
type Judge = Callable[[Subject, bool], bool]
# Where to read a matrix: as it is, or packed.
type Finder = Callable[[Tensor, WeightType, Matrix], Matrix]


class Rewrite:
    """The nodes that run in place of a graph's, and all that they point to.

    Layers differ only in their addresses. So a job is worked out for the first node of its form, and copied for others.
    """

    def __init__(
        self, work: Work, compiler: Compiler, judge: Judge, find: Finder | None, memory: Memory, with_attention: bool
    ) -> None:
        self._compiler, self._judge, self._find, self._memory = compiler, judge, find, memory
        self._instructions = instructions.of_this_processor()
        self._dispatcher = compiler.address(jobs.dispatcher, self._instructions[0])
        self._builder, self._jobs, self._chain = Builder(), list[Job](), Chain()
        self._products: dict[Hashable, tuple[LonePass, Spacing]] = {}
        self._row_operations: dict[bytes, tuple[RowOperation, Job] | None] = {}
        self._rounded: object = None  # the inputs that the shared memory holds: queries, keys and values share theirs
        self.nodes: list[Tensor] = []
        self.tiles: dict[Sight, Tiles] = {}

        takers = {operation_named(name): self._product for name in ("MUL_MAT", "MUL_MAT_ID")}
        if with_attention:
            takers[operation_named("FLASH_ATTN_EXT")] = self._attention
        takers |= {operation_named(name): self._row_operation for name in operations.BY_ROWS}
        for node in work.nodes():
            if not (node.op in takers and takers[node.op](node)):
                self._chain.end()
                self.nodes.append(node)

    def _run(self, job: Job) -> None:
        """Once all threads have left the job before it."""
        self._chain.end()
        self._jobs.append(job)
        self.nodes.append(self._builder.call(self._dispatcher, job.address))

    def _run_by_rows(self, job: Job, division: Division, read: Sequence[Region], *written: Region) -> None:
        self._jobs.append(job)
        if not self._chain.add(job, division, read, written):
            self.nodes.append(self._builder.call(self._dispatcher, job.address))

    def _product(self, node: Tensor) -> bool:
        if not (found := operations.product(node)):
            return False
        kind, matrix, batch, outputs = found
        how = arithmetic(kind, self._instructions[0])
        if not (product_jobs.suits(how, matrix) and self._judge(kind, product_jobs.has_few_tokens(how, matrix, batch))):
            return False
        if self._find:
            matrix = self._find(node.src[0], kind, matrix)
        if (form := (kind, matrix[1:], batch.inputs[1:], batch[1:], outputs[1:])) not in self._products:
            made = product_jobs.jobs(self._compiler, self._memory, how, matrix, batch, outputs)
            if not (lone := product_jobs.lone_pass(made)):
                self._rounded = None
                for job in made:
                    self._run(job)
                return bool(made)
            self._products[form] = lone, row_jobs.evenly(batch.inputs.token_bytes, matrix.width, lone.division)
        (rounding, division, multiplying), spacing = self._products[form]
        if self._rounded != (rounded := (node.src[1], rounding.kernel, rounding.arguments[1:])):
            self._rounded, inputs = rounded, batch.inputs.address
            self._run_by_rows(rounding.at(inputs), division, [(inputs, spacing)])
        self._run(multiplying.at(matrix.address, outputs.address))
        return True

    def _row_operation(self, node: Tensor) -> bool:
        first = node.src[0]
        second = node.src[1] or first
        if (form := graphs.form(node, first, second)) not in self._row_operations:
            found = operations.row_operation(node, self._memory.threads)
            self._row_operations[form] = (
                (found, row_jobs.job(self._compiler, self._memory, self._instructions[0], found))
                if found and self._judge("row operations", False)
                else None
            )
        if not (known := self._row_operations[form]):
            return False
        (_, _, division, first_spacing, second_spacing, spacing, _), job = known
        addresses = first.data, second.data, node.data
        read = (addresses[0], first_spacing), (addresses[1], second_spacing)
        self._run_by_rows(job.at(*addresses), division, read, (addresses[2], spacing))
        return True

    def _attention(self, node: Tensor) -> bool:
        if not (found := operations.attention(node)):
            return False
        layer, sight = found
        suited = attention_jobs.best_for(layer.heads, self._instructions)
        if not (suited and self._judge(layer.heads, layer.tokens <= FEW_TOKENS)):
            return False
        if sight not in self.tiles:
            self.tiles[sight] = sight.new_tiles()
        self._rounded = None
        if job := attention_jobs.job(self._compiler, self._memory, suited, layer, self.tiles[sight]):
            self._run(job)
        return job is not None
