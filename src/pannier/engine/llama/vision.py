"""Images: how many cells each takes, and prefilling them a tile at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from pannier.engine.ipc.protocol import Load
from pannier.engine.ipc.work import Image
from pannier.engine.llama import graphs, loading
from pannier.engine.llama.context import Context, check
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.model import Model
from pannier.engine.schedule import cells
from pannier.engine.schedule.scheduler import Chunk
from pannier.errors import InvalidRequestError
from pannier.planner.plan import HOST

_REMEMBERED_BYTES = 128 << 20


class Vision:
    """A model's projector, with the tiles that it encoded last."""

    def __init__(self, model: Model, load: Load, progress: Callable[[float], None]) -> None:
        self._device_id, self._width = load.placement.projector_device, model.input_width
        with graphs.hook_on_new_backend(wanted=self._device_id == HOST) as self._hook:
            self._projector = loading.load_projector(load.files, model, load.placement, load.threads, progress)
        self._encoded = LRUCache[tuple[str, int], NDArray[np.float32]](_REMEMBERED_BYTES, lambda rows: rows.nbytes)

    def cells(self, image: Image) -> list[int]:
        """An image's cells, with the text that the model wants around its tiles. Needs no pixels, and any thread."""
        found: list[int] = []
        tile = 0
        with split(self._projector, image.width, image.height) as parts:
            for part in parts:
                if is_tile(part):
                    size = lib.mtmd_input_chunk_get_n_tokens(part), lib.mtmd_input_chunk_get_n_pos(part)
                    found += cells.tile_cells(image.digest, tile, *size)
                    tile += 1
                else:
                    tokens = lib.mtmd_input_chunk_get_tokens_text(part, count := ffi.new("size_t *"))
                    found += (tokens[index] for index in range(count[0]))
        if tile > cells.MAX_TILES:
            raise InvalidRequestError(f"an image makes {tile} tiles but {cells.MAX_TILES} are allowed; scale it down")
        return found

    def read(self, context: Context, chunk: Chunk, images: list[Image]) -> None:
        """Prefill the tile that the chunk stands for."""
        key, tile = cells.tile_of(chunk.cells[0])
        image = next(image for image in images if cells.image_key(image.digest) == key)
        name = chunk.request.owner, chunk.cells[0]
        rows = self._encoded.get(name)
        with split(self._projector, image.width, image.height, image.rgb if rows is None else None) as parts:
            part = list(filter(is_tile, parts))[tile]
            if rows is None:
                rows = self._encode(part, context)
                with suppress(ValueError):  # it is larger than the whole cache
                    self._encoded[name] = rows
            with context.rewriting(len(chunk.cells)):
                status = lib.mtmd_helper_decode_image_chunk(
                    self._projector,
                    context.pointer,
                    part,
                    ffi.from_buffer("float[]", rows),
                    chunk.position,
                    chunk.sequence.slot,
                    context.shape.batch_tokens,
                    ffi.new("int32_t *"),
                    ffi.NULL,
                    ffi.NULL,
                )
        check(status)

    def _encode(self, part: Pointer, context: Context) -> NDArray[np.float32]:
        with self._hook.using(context.rewrite_large, context.threads):
            failed = lib.mtmd_encode_chunk(self._projector, part)
        if failed:
            raise loading.AllocationError(self._device_id)
        size = 4 * lib.mtmd_input_chunk_get_n_tokens(part) * self._width
        return np.frombuffer(ffi.buffer(lib.mtmd_get_output_embd(self._projector), size), np.float32).copy()


@contextmanager
def split(projector: Pointer, width: int, height: int, rgb: bytes | None = None) -> Iterator[list[Pointer]]:
    """An image's tiles and the text around them. Without pixels they can be counted, but not encoded."""
    marker = ffi.new("char[]", ffi.string(lib.mtmd_default_marker()))
    text = ffi.new("struct mtmd_input_text *", (marker, len(marker) - 1, False, True))
    with (
        ffi.gc(lib.mtmd_bitmap_init(width, height, rgb or ffi.NULL), lib.mtmd_bitmap_free) as bitmap,
        ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free) as parts,
    ):
        if lib.mtmd_tokenize(projector, parts, text, [bitmap], 1):
            raise InvalidRequestError(f"the model cannot take an image of {width} x {height} pixels; try another size")
        yield [lib.mtmd_input_chunks_get(parts, index) for index in range(lib.mtmd_input_chunks_size(parts))]


def is_tile(part: Pointer) -> bool:
    return bool(lib.mtmd_input_chunk_get_type(part) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT)
