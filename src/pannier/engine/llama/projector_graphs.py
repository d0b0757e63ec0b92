"""The memory of a projector's graph for an input of any size. llama.cpp itself only tells it for a warm-up input."""

import bisect
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from pannier.engine.ipc.work import SEGMENT_SAMPLES, Image
from pannier.engine.llama import loading, log, tiles
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.model import Model
from pannier.planner.plan import Placement

_SMALL_SIDE, _LARGE_SIDE = 64, 8192  # pixels
_RUNGS = 256, 1024  # tokens: measured on the way to a larger image
_MOST_SCRATCH_BYTES = 256 << 20  # for a measurement, which runs before anything is reserved
_MARGIN = 1.1  # on what is extrapolated


class _Measured(NamedTuple):
    tokens: int
    graph_bytes: int
    scratch_bytes: int


class GraphMeter:
    """A projector on the CPU whose graphs are allocated, and then stopped at their first node.

    Its buffer only grows, so inputs must be measured from the smallest up. It must be closed.
    """

    def __init__(self, path: str, model: Model, *, warm_up: bool) -> None:
        self._buffer_bytes = self._resident_bytes = 0
        self.scratch_bytes = 0  # the most that the host has held just to fill a graph's inputs, such as a mask
        self._measured: list[_Measured] = []
        self._callback = ffi.callback("bool(struct ggml_tensor *, bool, void *)", self._stop_early)
        params = loading.projector_params(0, threads=1)
        params.warmup, params.cb_eval = warm_up, self._callback
        with log.capture() as captured:
            self._projector = lib.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._projector:
            raise loading.failure("the projector", captured.complaints, Placement())
        self.log = captured.text
        self.sees: bool = lib.mtmd_support_vision(self._projector)
        self.non_causal: bool = self.sees and lib.mtmd_decode_use_non_causal(self._projector, ffi.NULL)

    def close(self) -> None:
        lib.mtmd_free(self._projector)

    def largest_square(self) -> int:
        """The tokens of the largest square image. 0 where images are scaled or cut to tiles of a fixed size."""
        if not self.sees or len(self._tile_tokens(_LARGE_SIDE)) > 1:
            return 0
        most = self._square_tokens(_LARGE_SIDE)
        return most if most > self._square_tokens(_SMALL_SIDE) else 0

    def audio_bytes(self) -> int:
        if not lib.mtmd_support_audio(self._projector):
            return 0
        return self._graph_bytes(tiles.AudioSegment(SEGMENT_SAMPLES, memoryview(bytes(4 * SEGMENT_SAMPLES))))

    def image_bytes(self, tokens: int) -> int:
        """For an image of that many tokens, in any shape."""
        wanted = min(tokens, self.largest_square())
        for rung in _RUNGS:
            if max((each.tokens for each in self._measured), default=0) < rung < wanted:
                self._measure_square(rung)
        if len(self._measured) > 1:
            first, last = self._measured[0], self._measured[-1]
            scratch = last.scratch_bytes * (tokens / last.tokens) ** 2
            if scratch > _MOST_SCRATCH_BYTES and first.tokens < last.tokens < tokens:
                self.scratch_bytes = math.ceil(_MARGIN * scratch)
                return math.ceil(_MARGIN * _extrapolated(first, last, tokens))
        # An oblong can have a few more tokens than the largest square, and a graph grows at most quadratically.
        return math.ceil(self._measure_square(wanted) * max(1, tokens / wanted) ** 2)

    def _measure_square(self, tokens: int) -> int:
        side = bisect.bisect_left(range(_LARGE_SIDE), tokens, _SMALL_SIDE, key=self._square_tokens)
        size = self._graph_bytes(Image(b"", side, side, bytes(3 * side * side)))
        self._measured.append(_Measured(self._square_tokens(side), size, self.scratch_bytes))
        return size

    def _square_tokens(self, side: int) -> int:
        """Without the tokens that some models put at the end of each row."""
        return math.isqrt(max(self._tile_tokens(side))) ** 2

    def _tile_tokens(self, side: int) -> list[int]:
        with tiles.split(self._projector, Image(b"", side, side, b""), with_data=False) as parts:
            return [lib.mtmd_input_chunk_get_n_tokens(part) for part in parts if tiles.is_tile(part)]

    def _graph_bytes(self, segment: tiles.Segment) -> int:
        earlier_peak = _peak_bytes()
        with log.capture() as captured, tiles.split(self._projector, segment, with_data=True) as parts:
            if lib.mtmd_encode_chunk(self._projector, next(filter(tiles.is_tile, parts))):
                raise loading.failure("the projector", captured.complaints, Placement())
        if (peak := _peak_bytes()) > earlier_peak:
            self.scratch_bytes = max(self.scratch_bytes, peak - self._resident_bytes)
        return self._buffer_bytes

    def _stop_early(self, node: Pointer, asking: bool, _: Pointer) -> bool:
        """ggml computes up to the first node that is asked for, shows it, and goes on only if told to."""
        buffer = node.buffer
        if not buffer or lib.ggml_backend_buffer_get_usage(buffer) != lib.GGML_BACKEND_BUFFER_USAGE_COMPUTE:
            return False
        self._buffer_bytes = max(self._buffer_bytes, lib.ggml_backend_buffer_get_size(buffer))
        self._resident_bytes = psutil.Process().memory_info().rss
        return asking


def _extrapolated(first: _Measured, last: _Measured, tokens: int) -> float:
    """A graph has a part for each token and a part for each pair, so its bytes per token lie on a line."""
    low, high = first.graph_bytes / first.tokens, last.graph_bytes / last.tokens
    slope = max(0, high - low) / (last.tokens - first.tokens)
    return tokens * (high + slope * (tokens - last.tokens))


def _peak_bytes() -> int:
    """The most that this process has ever had in memory."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":  # noqa: RET505 (mypy skips only a branch)
        # There, ru_maxrss starts at what the parent had.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
