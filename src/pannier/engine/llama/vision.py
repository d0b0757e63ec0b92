"""Images: how many cells each takes, and reading them into the cache a tile at a time."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray

from pannier.engine.ipc.protocol import Load
from pannier.engine.ipc.work import Image
from pannier.engine.llama import graphs, loading
from pannier.engine.llama.context import Context, check
from pannier.engine.schedule import cells
from pannier.engine.schedule.scheduler import Chunk
from pannier.errors import InvalidRequestError
from pannier.planner.plan import HOST

_REMEMBERED_BYTES = 128 << 20
Parts = list[mtmd_cpp.mtmd_input_chunk_p]


class Vision:
    def __init__(self, model: llama_cpp.llama_model_p, load: Load, progress: Callable[[float], None]) -> None:
        with graphs.new_backends() as backends:
            self._projector = loading.load_projector(load.files, model, load.placement, load.threads, progress)
        self._device_id = load.placement.projector_device
        self._detour = graphs.Detour(backends[0]) if graphs.REWRITES_APPLY and self._device_id == HOST else None
        self._width = llama_cpp.llama_model_n_embd_inp(model)
        self._encoded: OrderedDict[tuple[str, int], NDArray[np.float32]] = OrderedDict()

    def cells(self, image: Image) -> list[int]:
        """An image's cells, with the text that the model wants around its tiles. Needs no pixels, and any thread."""
        found: list[int] = []
        tile = 0
        with self._split(image, pixels=False) as parts:
            for part in parts:
                if _is_tile(part):
                    size = mtmd_cpp.mtmd_input_chunk_get_n_tokens(part), mtmd_cpp.mtmd_input_chunk_get_n_pos(part)
                    found += cells.tile_cells(image.digest, tile, *size)
                    tile += 1
                else:
                    count = ctypes.c_size_t()
                    tokens = mtmd_cpp.mtmd_input_chunk_get_tokens_text(part, ctypes.byref(count))
                    found += tokens[: count.value]
        if tile > cells.MAX_TILES:
            raise InvalidRequestError(f"an image makes {tile} tiles but {cells.MAX_TILES} are allowed; scale it down")
        return found

    def read(self, context: Context, chunk: Chunk, images: list[Image]) -> None:
        key, tile = cells.tile_of(chunk.cells[0])
        image = next(image for image in images if cells.image_key(image.digest) == key)
        name = chunk.request.owner, chunk.cells[0]
        with self._split(image, pixels=name not in self._encoded) as parts:
            part = list(filter(_is_tile, parts))[tile]
            rows = self._encoded.pop(name) if name in self._encoded else self._encode(part, context)
            self._remember(name, rows)
            with context.rewriting(len(chunk.cells)):
                status = mtmd_cpp.mtmd_helper_decode_image_chunk(
                    self._projector,
                    context.pointer,
                    part,
                    rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
                    chunk.position,
                    chunk.sequence.slot,
                    context.shape.batch_tokens,
                    ctypes.byref(llama_cpp.llama_pos()),
                    ctypes.cast(0, mtmd_cpp.mtmd_helper_post_decode_callback),
                    ctypes.c_void_p(),
                )
        check(status)

    def _encode(self, part: mtmd_cpp.mtmd_input_chunk_p, context: Context) -> NDArray[np.float32]:
        with self._detour.taken(context.products.choose, context.threads) if self._detour else nullcontext():
            failed = mtmd_cpp.mtmd_encode_chunk(self._projector, part)
        if failed:
            raise loading.AllocationError(self._device_id)
        size = mtmd_cpp.mtmd_input_chunk_get_n_tokens(part) * self._width
        return np.ctypeslib.as_array(mtmd_cpp.mtmd_get_output_embd(self._projector), (size,)).copy()

    def _remember(self, name: tuple[str, int], rows: NDArray[np.float32]) -> None:
        self._encoded[name] = rows
        while sum(kept.nbytes for kept in self._encoded.values()) > _REMEMBERED_BYTES:
            self._encoded.popitem(last=False)

    @contextmanager
    def _split(self, image: Image, pixels: bool) -> Iterator[Parts]:
        data = ctypes.cast(ctypes.c_char_p(image.rgb), ctypes.POINTER(ctypes.c_uint8)) if pixels else None
        bitmap = mtmd_cpp.mtmd_bitmap_init(image.width, image.height, data)
        parts = mtmd_cpp.mtmd_input_chunks_init()
        assert bitmap and parts
        try:
            marker = mtmd_cpp.mtmd_default_marker()
            text = ctypes.byref(mtmd_cpp.mtmd_input_text(marker, len(marker), False, True))
            if mtmd_cpp.mtmd_tokenize(self._projector, parts, text, (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
                raise InvalidRequestError(
                    f"the model cannot take an image of {image.width} x {image.height} pixels; try another size"
                )
            count = mtmd_cpp.mtmd_input_chunks_size(parts)
            yield [mtmd_cpp.mtmd_input_chunks_get(parts, index) for index in range(count)]
        finally:
            mtmd_cpp.mtmd_input_chunks_free(parts)
            mtmd_cpp.mtmd_bitmap_free(bitmap)


def _is_tile(part: mtmd_cpp.mtmd_input_chunk_p) -> bool:
    return bool(mtmd_cpp.mtmd_input_chunk_get_type(part) != mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT)
