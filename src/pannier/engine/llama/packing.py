"""Moving a model's matrices from the pages of its file into the packed layout, between two steps."""

import ctypes
import mmap
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pannier.devices import host
from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import Builder, Tensor
from pannier.engine.llama.library import ffi, lib, text
from pannier.kernels import instructions, jobs, product_jobs
from pannier.kernels.compiling import Compiler
from pannier.kernels.product_jobs import Matrix
from pannier.kernels.weights import WeightType
from pannier.planner.plan import MIB

_TURN_S = 0.1  # a new request waits no longer, unless one matrix takes more
_SPARE_BYTES = 128 * MIB
_EMBEDDINGS = "token_embd.weight"


class PackedWeights:
    """The file's mapping stays valid, so whatever else reads a matrix only brings its pages back."""

    def __init__(self, compiler: Compiler, is_worth_packing: Callable[[WeightType], bool]) -> None:
        self._compiler, self._is_worth_packing = compiler, is_worth_packing
        self._places: dict[Matrix, Matrix] = {}
        self._waiting: list[tuple[WeightType, Matrix]] = []
        self._embeddings: Matrix | None = None  # if they are the output layer too
        self._blocks: list[NDArray[np.uint8]] = []
        self._next = self._end = 0  # of the last block
        self.count = 0  # of matrices that are packed

    def find(self, weights: Tensor, kind: WeightType, matrix: Matrix) -> Matrix:
        """Where a product should read a matrix. One that is met for the first time begins to wait."""
        if matrix not in self._places and _is_mapped(weights):
            self._places[matrix] = matrix
            if matrix.rows % instructions.of_this_processor()[0].lanes == 0 and self._is_worth_packing(kind):
                self._waiting.append((kind, matrix))
            if text(weights.name) == _EMBEDDINGS:
                self._embeddings = matrix
        return self._places.get(matrix, matrix)

    def pack_some(self, threads: int) -> bool:
        """Say whether any waited. If the host has no room for a matrix twice, the rest stay as they are."""
        if self._embeddings and self._places[self._embeddings].packed:  # looking tokens up brings pages back
            _release(self._embeddings.address, self._embeddings.size)
        if not self._waiting:
            return False
        until, sizes = time.monotonic() + _TURN_S, [jobs.whole_lines(matrix.size) for _, matrix in self._waiting]
        if host.free_bytes() < max(sizes) + _SPARE_BYTES or not self._reserve(sum(sizes)):
            self._waiting.clear()
        while self._waiting and time.monotonic() < until:
            kind, matrix = self._waiting.pop()
            self._places[matrix] = pack(self._compiler, kind, matrix, self._next, threads)
            self._next += sizes.pop()
            self.count += 1
            _release(matrix.address, matrix.size)
        return True

    def _reserve(self, size: int) -> bool:
        """Addresses for so many bytes. Memory is taken only as they are written to."""
        if self._end - self._next < size:
            try:
                self._blocks.append(block := np.empty(size + jobs.whole_lines(1), np.uint8))  # in huge pages
            except MemoryError:
                return False
            self._next = jobs.whole_lines(block.ctypes.data)
            self._end = self._next + size
        return True

    def close(self) -> None:
        self._blocks.clear()


def pack(compiler: Compiler, kind: WeightType, matrix: Matrix, target: int, threads: int) -> Matrix:
    """On ggml's threads."""
    chosen, builder = instructions.of_this_processor()[0], Builder()
    job = product_jobs.packing_job(compiler, threads, kind, chosen, matrix, target)
    graph = graphs.with_nodes(None, [builder.call(compiler.address(jobs.dispatcher, chosen), job.address)])
    with ffi.gc(graphs.new_backend(threads), lib.ggml_backend_free) as backend:
        lib.ggml_backend_graph_compute(backend, graph)
    return matrix._replace(address=target, packed=True)


def _is_mapped(tensor: Tensor) -> bool:
    """Whether it is a whole tensor of a mapped file. Any other memory would be lost if it were released."""
    if not tensor.buffer or tensor.view_src:
        return False
    return text(lib.ggml_backend_buft_name(lib.ggml_backend_buffer_get_type(tensor.buffer))) == "CPU_Mapped"


def _release(address: int, size: int) -> None:
    """Leave the whole pages of this part of a mapped file to the system's cache, which drops them when it must."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(max(0, end - start))
    if sys.platform == "win32":
        ctypes.windll.kernel32.VirtualUnlock(*pages)  # pages that are not locked leave the working set
    else:
        if sys.platform == "linux":  # or a small tensor nearby would bring them back with its own
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_NOHUGEPAGE)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
