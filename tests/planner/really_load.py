"""Run as a script, since a process keeps its workers to itself until it ends. Loads each plan on its input for real."""

import sys

import msgspec

from pannier.engine.ipc.work import SEGMENT_SAMPLES, Audio, Image
from pannier.engine.llama import devices, loading, tiles
from pannier.engine.llama.context import Context
from pannier.engine.llama.library import lib
from pannier.planner.plan import Files, Plan


def load(files, plan):
    """After a full batch and the largest media: what llama.cpp says it holds, and what each worker has given."""
    model = loading.load_model(files, plan.placement)
    context = Context(model, plan.shape, threads=1, adapters=(), workspace_bytes=0)
    projector = files.projector and loading.load_projector(files, model, plan.placement, threads=1)
    context.logits([([0] * plan.shape.batch_tokens, 0, 0, 1)])
    if projector:
        encode_largest(projector, plan.placement.image_max_tokens)
    memory = {device_id: devices.memory(devices.find(device_id)) for device_id in plan.placement.device_ids}
    result = {
        "allocated": loading.allocated(context.pointer),
        "given": {key: total - free for key, (free, total) in memory.items()},
    }
    if projector:
        lib.mtmd_free(projector)
    context.close()
    model.close()
    return result


def encode_largest(projector, image_max_tokens):
    """Gemma 4's largest image is no square."""
    width, height = (35 * 48, 32 * 48) if image_max_tokens == 1120 else (2048, 2048)
    inputs = [Image(b"", width, height, bytes(3 * width * height))] if lib.mtmd_support_vision(projector) else []
    if lib.mtmd_support_audio(projector):
        inputs += tiles.segments(Audio(b"", SEGMENT_SAMPLES, bytes(4 * SEGMENT_SAMPLES)))
    for each in inputs:
        with tiles.split(projector, each, with_data=True) as parts:
            assert lib.mtmd_encode_chunk(projector, next(filter(tiles.is_tile, parts))) == 0


def attempt(files, plan):
    try:
        return load(files, plan)
    except loading.AllocationError as error:
        return {"failed": error.device_id}


if __name__ == "__main__":
    loads = msgspec.json.decode(sys.stdin.buffer.read(), type=list[tuple[Files, Plan]])
    sys.stdout.buffer.write(msgspec.json.encode([attempt(*each) for each in loads]))
