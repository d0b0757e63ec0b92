"""The worst steps, run before a model is called ready, so that a driver asks for its memory while no answer is open."""

import time
from collections.abc import Callable

from pannier.engine.embed.embedder import Embedder
from pannier.engine.ipc.work import SEGMENT_SAMPLES, Audio, Image, Media, Passages
from pannier.engine.llama.context import Context
from pannier.engine.llama.encoder import Encoder
from pannier.engine.schedule import cells
from pannier.engine.schedule.kv_pool import Sequence
from pannier.engine.schedule.request import ScheduledRequest
from pannier.engine.schedule.scheduler import Chunk

_LARGE_SIDE = 2048  # pixels
_FILL_S = 1.0  # a slow device is rehearsed as deep as it gets in this time
_WARM_UP_FACTOR = 8
_REPEATS = 3  # CUDA captures a graph only for a step that it has seen before


def rehearse(context: Context, encoder: Encoder | None, progress: Callable[..., None]) -> None:
    shape = context.shape
    sequences = [Sequence(slot, "") for slot in range(min(shape.slots, shape.max_outputs, shape.batch_tokens))]
    _warm_up(context, progress)
    if encoder and encoder.sees:
        progress(slow=True)
        _read_tile(context, encoder, Image(b"image", _LARGE_SIDE, _LARGE_SIDE, bytes(3 * _LARGE_SIDE**2)))
    if encoder and encoder.hears:
        progress(slow=True)
        _read_tile(context, encoder, Audio(b"audio", SEGMENT_SAMPLES, bytes(4 * SEGMENT_SAMPLES)))
    room = _fill_with_copies(context, sequences[1:], shape.pool_tokens - len(sequences) * _REPEATS)
    progress()
    deadline = time.monotonic() + _FILL_S
    while room > 0:
        context.decode([_chunk(sequences[0], [0] * min(shape.batch_tokens, room))])
        room = room - shape.batch_tokens if time.monotonic() < deadline else 0
        progress()
    for _ in range(_REPEATS):
        context.decode([_chunk(sequence, [0]) for sequence in sequences])
        progress()
    for sequence in sequences:
        context.cut(sequence.slot, 0)


def rehearse_embedding(embedder: Embedder) -> None:
    longest = embedder.longest_tokens
    passages = Passages(["a " * longest, "a", "a"], longest, truncate=True, query="a" if embedder.ranks else None)
    embedder.submit(-1, embedder.tokenize(passages))
    while embedder.busy:
        embedder.step()


def _warm_up(context: Context, progress: Callable[[], None]) -> None:
    """Work up to a full batch, so that the server can tell a slow device from one that has gone silent."""
    size = 1
    while size < context.shape.batch_tokens:
        context.decode([_chunk(Sequence(0, ""), [0] * size)])
        context.cut(0, 0)
        progress()
        size *= _WARM_UP_FACTOR


def _read_tile(context: Context, encoder: Encoder, media: Media) -> None:
    content = encoder.cells(media)
    start = next(index for index, cell in enumerate(content) if cells.is_media(cell))
    tile = content[start : cells.next_boundary(content, start + 1)]
    if len(tile) <= context.shape.pool_tokens:
        encoder.read(context, _chunk(Sequence(0, ""), tile), [media])
        context.cut(0, 0)


def _fill_with_copies(context: Context, sequences: list[Sequence], room: int) -> int:
    """Give each sequence a copy of one batch, which fills the pool far sooner than prefill. Return the room left."""
    batch = [0] * context.shape.batch_tokens
    filled = sequences[: max(0, room // len(batch) - 1)]
    if filled:
        context.decode([_chunk(filled[0], batch)])
        state = context.save(filled[0].slot)
        for sequence in filled[1:]:
            context.load(sequence.slot, state)
            sequence.append(batch)
    return room - len(filled) * len(batch)


def _chunk(sequence: Sequence, content: list[int]) -> Chunk:
    chunk = Chunk(ScheduledRequest(0, "", [], 0, set(), 0, 0, None), sequence, sequence.position, content, 1)
    sequence.append(content)
    return chunk
