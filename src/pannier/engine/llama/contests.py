"""Timing a kernel against ggml's own, on one thread. A kernel whose results differ from it loses."""

import math
import time
from statistics import geometric_mean

import numpy as np

from pannier.engine.llama import graphs, packing
from pannier.engine.llama.graphs import F16, F32, Builder, Tensor
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.names import type_named
from pannier.engine.llama.rewrite import Subject
from pannier.engine.llama.rewriter import Rewriter
from pannier.kernels.attention import Heads
from pannier.kernels.compiling import Compiler
from pannier.kernels.direct_product import FEW_TOKENS
from pannier.kernels.product_jobs import Matrix
from pannier.kernels.weights import WeightType

_ROUNDS = 5
_WIDTH, _ROWS = 2048, 512
_STREAMED_BYTES = 36 << 20  # for few tokens the weights must come from memory, as a model's do
_CELLS, _KV_HEADS, _GROUP = 512, 2, 2
_TOLERANCE = 0.05  # of the results' norm; both round their inputs
_PATTERN_BYTES = 65521  # a prime, so that no two rows are alike


def speed_up(
    compiler: Compiler, subject: Subject, few: bool, buffer_type: Pointer | None, packed: bool = False
) -> float:
    """ggml's time over ours, for few tokens or for many.

    With a type of buffer, ggml's weights are repacked in one. `packed` says the same of ours.
    """
    contest, batches = _Contest(compiler, packed), (1, FEW_TOKENS) if few else (64,)
    if isinstance(subject, Heads):
        return _mean([contest.ratio([node], [node]) for node in (contest.attention(subject, n) for n in batches)])
    if isinstance(subject, str):
        return contest.ratio(nodes := contest.row_operations(), nodes)
    kind = type_named(subject.name)
    shape = _WIDTH, _STREAMED_BYTES // lib.ggml_row_size(kind, _WIDTH) // 64 * 64 if few else _ROWS
    ours = contest.tensor(kind, shape)
    theirs = contest.tensor(kind, shape, buffer_type) if buffer_type else ours
    return _mean([contest.ratio([contest.product(ours, n)], [contest.product(theirs, n)]) for n in batches])


def _mean(ratios: list[float]) -> float:
    return geometric_mean(ratios) if all(ratios) else 0


class _Contest:
    def __init__(self, compiler: Compiler, packed: bool) -> None:
        self._compiler = compiler
        self._builder, self._buffers = Builder(), list[Pointer]()
        self._backend = ffi.gc(graphs.new_backend(threads=1), lib.ggml_backend_free)
        self._rewriter = Rewriter(compiler, lambda *_: True, 4 << 20, self._pack if packed else None)

    def _pack(self, weights: Tensor, kind: WeightType, matrix: Matrix) -> Matrix:
        copy = self.tensor(weights.type, (matrix.width, matrix.rows), zeros=True)
        return packing.pack(self._compiler, kind, matrix, copy.data, threads=1)

    def tensor(self, kind: int, shape: tuple[int, ...], buffer_type: Pointer = None, zeros: bool = False) -> Tensor:
        made, buffer_type = self._builder.tensor(kind, 0, shape), buffer_type or lib.ggml_backend_cpu_buffer_type()
        buffer = lib.ggml_backend_buft_alloc_buffer(
            buffer_type, lib.ggml_backend_buft_get_alloc_size(buffer_type, made)
        )
        if not buffer:
            raise MemoryError
        self._buffers.append(ffi.gc(buffer, lib.ggml_backend_buffer_free))
        lib.ggml_backend_tensor_alloc(buffer, made, lib.ggml_backend_buffer_get_base(buffer))
        size, random = lib.ggml_nbytes(made), np.random.default_rng(0)
        if zeros:
            pattern = np.zeros(size, np.uint8)
        elif kind == F32:
            pattern = random.standard_normal(_PATTERN_BYTES, np.float32).view(np.uint8)
        else:  # these bytes make ordinary numbers in every type
            pattern = random.integers(256, size=_PATTERN_BYTES, dtype=np.uint8) & 0xBF | 0x20
        lib.ggml_backend_tensor_set(made, ffi.from_buffer(np.resize(pattern, size)), 0, size)
        return made

    def product(self, weights: Tensor, tokens: int) -> Tensor:
        result = self.tensor(F32, (weights.ne[1], tokens))
        return self._builder.node("mul_mat", result.data, weights, self.tensor(F32, (_WIDTH, tokens)))

    def row_operations(self) -> list[Tensor]:
        """As they come in a layer, since the kernels gain by running them together."""
        inputs, weights, results = (self.tensor(F32, (_WIDTH, rows)) for rows in (64, 1, 64))
        nodes = [self._builder.node("add", results.data, inputs, weights)]
        # Anywhere but last, an RMS norm has ggml look for the counts of uses that this graph lacks.
        for name, operand in ("norm", 1e-5), ("mul", weights), ("swiglu_split", inputs), ("rms_norm", 1e-5):
            nodes.append(self._builder.node(name, results.data, nodes[-1], operand))
        return nodes

    def attention(self, heads: Heads, tokens: int) -> Tensor:
        queries = self.tensor(F32, (heads.key_width, tokens, _KV_HEADS * _GROUP))
        keys = self.tensor(type_named(heads.key_type), (heads.key_width, _CELLS, _KV_HEADS))
        values = self.tensor(type_named(heads.value_type), (heads.value_width, _CELLS, _KV_HEADS))
        mask = self.tensor(F16, (_CELLS, tokens), zeros=True)
        result = self.tensor(F32, (heads.value_width, _KV_HEADS * _GROUP, tokens))
        return self._builder.node("flash_attn_ext", result.data, queries, keys, values, mask, 0.005, 0, heads.capped)

    def ratio(self, ours: list[Tensor], theirs: list[Tensor]) -> float:
        """They take turns, and the best time of each counts, so that a busy machine does not decide."""
        candidates = [self._rewriter.choose(graphs.with_nodes(None, ours), 1), graphs.with_nodes(None, theirs)]
        best, results = [math.inf, math.inf], {}
        for index in [0, 1] * _ROUNDS:
            started = time.perf_counter()
            lib.ggml_backend_graph_compute(self._backend, candidates[index])
            best[index] = min(best[index], time.perf_counter() - started)
            results[index] = graphs.contents((ours, theirs)[index][-1], np.float32).astype(np.float64)
        agree = np.linalg.norm(results[0] - results[1]) < _TOLERANCE * np.linalg.norm(results[1])
        return best[1] / best[0] if agree else 0
