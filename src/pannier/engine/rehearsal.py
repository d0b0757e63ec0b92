"""The worst steps, run before a model is called ready, so that a driver asks for its memory while no answer is open."""

import time
from collections.abc import Callable

from pannier.engine import cells
from pannier.engine.context import Context
from pannier.engine.pool import Sequence
from pannier.engine.request import Request
from pannier.engine.scheduler import Chunk
from pannier.engine.vision import Vision
from pannier.engine.work import Image

_LARGE_IMAGE_SIDE = 2048
_FILL_S = 1.0  # a slow device is rehearsed as deep as it gets in this time
_REPEATS = 3  # CUDA captures a graph only for a step that it has seen before


def rehearse(context: Context, vision: Vision | None, progress: Callable[[], None]) -> None:
    shape = context.shape
    streams = min(shape.slots, shape.max_outputs, shape.batch_tokens)
    request = Request(0, "", [], 0, set(), 0, 0, None)
    sequences = [Sequence(slot, "") for slot in range(streams)]

    def chunk(sequence: Sequence, content: list[int], outputs: int) -> Chunk:
        made = Chunk(request, sequence, sequence.position, content, outputs)
        sequence.append(content)
        return made

    if vision:
        side = _LARGE_IMAGE_SIDE
        image = Image(b"rehearsal", side, side, bytes(3 * side * side))
        content = vision.cells(image)
        start = next(index for index, cell in enumerate(content) if cell < 0)
        tile = content[start : cells.next_boundary(content, start + 1)]
        if len(tile) <= shape.pool_tokens:
            vision.read(context, Chunk(request, sequences[0], 0, tile, 0), [image])
            context.cut(0, 0)
    deadline = time.monotonic() + _FILL_S
    room = shape.pool_tokens - streams * _REPEATS
    for sequence in sequences[1:]:
        # Copies of one batch fill the pool far sooner than reading does.
        if room > 2 * shape.batch_tokens:
            if sequence is sequences[1]:
                context.decode([chunk(sequence, [0] * shape.batch_tokens, 1)])
                state = context.save(sequence.slot)
            else:
                context.load(sequence.slot, state)
                sequence.append([0] * shape.batch_tokens)
            room -= shape.batch_tokens
    while room > 0:
        context.decode([chunk(sequences[0], [0] * min(shape.batch_tokens, room), 1)])
        room = room - shape.batch_tokens if time.monotonic() < deadline else 0
        progress()
    for _ in range(_REPEATS):
        context.decode([chunk(sequence, [0], 1) for sequence in sequences])
    for sequence in sequences:
        context.cut(sequence.slot, 0)
