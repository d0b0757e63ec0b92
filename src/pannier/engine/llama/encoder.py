"""Images and audio: how many cells each takes, and prefilling them a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from pannier.engine.ipc.protocol import Load
from pannier.engine.ipc.work import Audio, Image, Media
from pannier.engine.llama import loading, tiles
from pannier.engine.llama.acceleration import Acceleration
from pannier.engine.llama.context import Context, check
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.model import Model
from pannier.engine.schedule import cells
from pannier.engine.schedule.scheduler import Chunk
from pannier.errors import InvalidRequestError, StalePromptError

_REMEMBERED_BYTES = 128 << 20


class Encoder:
    """A model's projector, with the tiles that it encoded last."""

    def __init__(self, model: Model, load: Load, progress: Callable[[float], None]) -> None:
        self._placement, self._width = load.placement, model.input_width
        self._architecture = model.metadata("general.architecture")
        self._acceleration = Acceleration(load.threads)
        with self._acceleration.of_next_backend():
            self._projector = loading.load_projector(load.files, model, load.placement, load.threads, progress)
        self._encoded = LRUCache[tuple[str, int], NDArray[np.float32]](_REMEMBERED_BYTES, lambda rows: rows.nbytes)
        self.sees: bool = lib.mtmd_support_vision(self._projector)
        self.hears: bool = lib.mtmd_support_audio(self._projector)

    def cells(self, media: Media) -> list[int]:
        """Its cells, with the text that the model wants around its tiles. Needs no data, and any thread."""
        self._check(media)
        found: list[int] = []
        closing: list[int] = []
        for key, segment in self._segments(media):
            content = self._segment_cells(key, segment)
            inside = [index for index, cell in enumerate(content) if cells.is_media(cell)]
            found += content[inside[0] if found else 0 : inside[-1] + 1]
            closing = content[inside[-1] + 1 :]
        return found + closing

    def check_made_here(self, content: Sequence[int], media: Sequence[Media]) -> None:
        """A prompt can outlive its runner, and the next one may give an image another number of cells."""
        keys = {key for each in media for key, _ in self._segments(each)}
        if any(cells.tile_of(cell)[0] not in keys for cell in set(content) if cells.is_media(cell)):
            raise StalePromptError(
                "the free memory changed, so the model was loaded again with images of at most "
                f"{self._placement.image_max_tokens} tokens; send the request again"
            )

    def read(self, context: Context, chunk: Chunk, media: Sequence[Media]) -> None:
        """Prefill the tile that the chunk stands for."""
        key, tile = cells.tile_of(chunk.cells[0])
        segment = next(segment for each in media for its_key, segment in self._segments(each) if its_key == key)
        name = chunk.request.owner, chunk.cells[0]
        rows = self._encoded.get(name)
        with tiles.split(self._projector, segment, with_data=rows is None) as parts:
            part = list(filter(tiles.is_tile, parts))[tile]
            if rows is None:
                rows = self._encode(part)
                with suppress(ValueError):  # it is larger than the whole cache
                    self._encoded[name] = rows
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

    def _check(self, media: Media) -> None:
        if isinstance(media, Audio):
            if not self.hears:
                raise InvalidRequestError("llama.cpp cannot give audio to this model; use another audio model")
        elif not self.sees:
            raise InvalidRequestError("this model cannot see images; use a vision model")
        elif 0 < self._placement.image_max_tokens < max(media.width / media.height, media.height / media.width):
            # Even a single row of tokens would be longer than what was planned for.
            raise InvalidRequestError(
                f"an image of {media.width} x {media.height} pixels is too narrow: one side may be at most "
                f"{self._placement.image_max_tokens} times the other; crop it, or add a margin"
            )

    def _segments(self, media: Media) -> Iterator[tuple[int, tiles.Segment]]:
        """Each with its key. An image at another detail is another image to the prefix cache."""
        if isinstance(media, Image):
            yield cells.media_key(media.digest, self._placement.image_max_tokens), media
        else:
            for index, segment in enumerate(tiles.segments(media)):
                yield cells.media_key(media.digest, index), segment

    def _segment_cells(self, key: int, segment: tiles.Segment) -> list[int]:
        found: list[int] = []
        tile = 0
        with tiles.split(self._projector, segment, with_data=False) as parts:
            for part in parts:
                if tiles.is_tile(part):
                    size = lib.mtmd_input_chunk_get_n_tokens(part), lib.mtmd_input_chunk_get_n_pos(part)
                    found += cells.tile_cells(key, tile, *size)
                    tile += 1
                else:
                    tokens = lib.mtmd_input_chunk_get_tokens_text(part, count := ffi.new("size_t *"))
                    found += (tokens[index] for index in range(count[0]))
        if tile > cells.MAX_TILES:
            raise InvalidRequestError(f"an image makes {tile} tiles but {cells.MAX_TILES} are allowed; scale it down")
        return found

    def _encode(self, part: Pointer) -> NDArray[np.float32]:
        if lib.mtmd_encode_chunk(self._projector, part):
            raise loading.AllocationError(self._placement.projector_device)
        size = 4 * lib.mtmd_input_chunk_get_n_tokens(part) * self._width
        rows = np.frombuffer(ffi.buffer(lib.mtmd_get_output_embd(self._projector), size), np.float32).copy()
        return tiles.in_trained_order(rows, self._width, self._architecture)
