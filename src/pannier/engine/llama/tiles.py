"""Cutting images and audio into tiles: the parts that a projector encodes in one piece."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pannier.engine.ipc.work import SAMPLE_RATE, SEGMENT_SAMPLES, Audio, Image
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.errors import InvalidRequestError

_SHORTEST_S = 0.25  # mtmd aborts on less than a frame of samples, so silence is added


class AudioSegment(NamedTuple):
    samples: int
    data: memoryview


Segment = Image | AudioSegment


def segments(audio: Audio) -> Iterator[AudioSegment]:
    """Some projectors take a clip of any length as one tile, whose graph no plan could cover."""
    for start in range(0, audio.samples, SEGMENT_SAMPLES):
        count = min(SEGMENT_SAMPLES, audio.samples - start)
        yield AudioSegment(count, memoryview(audio.data)[4 * start : 4 * (start + count)])


@contextmanager
def split(projector: Pointer, segment: Segment, *, with_data: bool) -> Iterator[list[Pointer]]:
    """The tiles and the text around them. Without data they can be counted, but not encoded."""
    marker = ffi.new("char[]", ffi.string(lib.mtmd_default_marker()))
    text = ffi.new("struct mtmd_input_text *", (marker, len(marker) - 1, False, True))
    if isinstance(segment, Image):
        made = lib.mtmd_bitmap_init(segment.width, segment.height, segment.data if with_data else ffi.NULL)
        refusal = f"the model cannot take an image of {segment.width} x {segment.height} pixels; try another size"
    else:
        made = _audio_bitmap(segment, lib.mtmd_get_audio_sample_rate(projector), with_data)
        refusal = "the model cannot take a whole audio clip in its prompt; use another audio model"
    with (
        ffi.gc(made, lib.mtmd_bitmap_free) as bitmap,
        ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free) as parts,
    ):
        if lib.mtmd_tokenize(projector, parts, text, [bitmap], 1):
            raise InvalidRequestError(refusal)
        yield [lib.mtmd_input_chunks_get(parts, index) for index in range(lib.mtmd_input_chunks_size(parts))]


def is_tile(part: Pointer) -> bool:
    return bool(lib.mtmd_input_chunk_get_type(part) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT)


def in_trained_order(rows: NDArray[np.float32], width: int, architecture: str) -> NDArray[np.float32]:
    """An encoded tile. llama.cpp leaves Llama 4's square of tokens by columns, and the model was trained on rows."""
    if architecture != "llama4":
        return rows
    side = math.isqrt(rows.size // width)
    return rows.reshape(side, side, width).swapaxes(0, 1).ravel()


def _audio_bitmap(segment: AudioSegment, rate: int, with_data: bool) -> Pointer:
    count = max(segment.samples * rate // SAMPLE_RATE, int(_SHORTEST_S * rate))
    if not with_data:
        return lib.mtmd_bitmap_init_from_audio(count, ffi.NULL)
    times = np.arange(count) * (SAMPLE_RATE / rate)
    samples = np.interp(times, np.arange(segment.samples), np.frombuffer(segment.data, np.float32), right=0)
    return lib.mtmd_bitmap_init_from_audio(count, ffi.from_buffer("float[]", samples.astype(np.float32)))
