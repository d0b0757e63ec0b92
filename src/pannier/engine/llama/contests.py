"""Timing a kernel against ggml's own, on one thread. A contest takes a few tenths of a second."""

import math
import time
from statistics import geometric_mean

import numpy as np

from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import F16, F32, Builder, Tensor
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.names import type_named
from pannier.engine.llama.rewriting import Rewriter
from pannier.kernels.attention import Heads
from pannier.kernels.compiling import Compiler
from pannier.kernels.direct_product import FEW_TOKENS
from pannier.kernels.weights import WeightType

_ROUNDS = 5
_WIDTH, _ROWS = 2048, 512
_STREAMED_BYTES = 36 << 20  # for few tokens the weights must come from memory, as a model's do
_CELLS, _KV_HEADS, _GROUP = 512, 2, 2
_FILLING = 0x3C  # a byte that makes ordinary numbers in every type


def speed_up(compiler: Compiler, subject: WeightType | Heads, few: bool, buffer_type: Pointer | None) -> float:
    """ggml's time over ours, for few tokens or for many. With a type of buffer, ggml's weights are repacked in one."""
    contest, batches = _Contest(compiler), (1, FEW_TOKENS) if few else (64,)
    if isinstance(subject, Heads):
        return geometric_mean(contest.ratio(node, node) for node in (contest.attention(subject, n) for n in batches))
    kind = type_named(subject.name)
    shape = _WIDTH, _STREAMED_BYTES // lib.ggml_row_size(kind, _WIDTH) // 64 * 64 if few else _ROWS
    ours = contest.tensor(kind, shape)
    theirs = contest.tensor(kind, shape, buffer_type) if buffer_type else ours
    return geometric_mean(contest.ratio(contest.product(ours, n), contest.product(theirs, n)) for n in batches)


class _Contest:
    def __init__(self, compiler: Compiler) -> None:
        self._builder, self._buffers = Builder(), list[Pointer]()
        self._backend = ffi.gc(graphs.new_backend(threads=1), lib.ggml_backend_free)
        self._rewriter = Rewriter(compiler, lambda *_: True, 4 << 20)

    def tensor(self, kind: int, shape: tuple[int, ...], buffer_type: Pointer = None, filling: int = _FILLING) -> Tensor:
        made, buffer_type = self._builder.tensor(kind, 0, shape), buffer_type or lib.ggml_backend_cpu_buffer_type()
        buffer = lib.ggml_backend_buft_alloc_buffer(
            buffer_type, lib.ggml_backend_buft_get_alloc_size(buffer_type, made)
        )
        if not buffer:
            raise MemoryError
        self._buffers.append(ffi.gc(buffer, lib.ggml_backend_buffer_free))
        lib.ggml_backend_tensor_alloc(buffer, made, lib.ggml_backend_buffer_get_base(buffer))
        if lib.ggml_backend_buffer_is_host(buffer):
            lib.ggml_backend_buffer_clear(buffer, filling)
        else:
            content = np.full(lib.ggml_nbytes(made), filling, np.uint8)
            lib.ggml_backend_tensor_set(made, ffi.from_buffer(content), 0, len(content))
        return made

    def product(self, weights: Tensor, tokens: int) -> Tensor:
        result = self.tensor(F32, (weights.ne[1], tokens))
        return self._builder.node("mul_mat", result.data, weights, self.tensor(F32, (_WIDTH, tokens)))

    def attention(self, heads: Heads, tokens: int) -> Tensor:
        queries = self.tensor(F32, (heads.key_width, tokens, _KV_HEADS * _GROUP))
        keys = self.tensor(type_named(heads.key_type), (heads.key_width, _CELLS, _KV_HEADS))
        values = self.tensor(type_named(heads.value_type), (heads.value_width, _CELLS, _KV_HEADS))
        mask = self.tensor(F16, (_CELLS, tokens), filling=0)
        result = self.tensor(F32, (heads.value_width, _KV_HEADS * _GROUP, tokens))
        return self._builder.node("flash_attn_ext", result.data, queries, keys, values, mask, 1, 0, heads.capped)

    def ratio(self, ours: Tensor, theirs: Tensor) -> float:
        """They take turns, and the best time of each counts, so that a busy machine does not decide."""
        candidates = [self._rewriter.choose(graphs.with_nodes(None, [ours]), 1), graphs.with_nodes(None, [theirs])]
        best = [math.inf, math.inf]
        for index in [0, 1] * _ROUNDS:
            started = time.perf_counter()
            lib.ggml_backend_graph_compute(self._backend, candidates[index])
            best[index] = min(best[index], time.perf_counter() - started)
        return best[1] / best[0]
