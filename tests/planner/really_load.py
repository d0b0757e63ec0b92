"""Run as a script, since a process keeps its workers to itself until it ends. Loads each plan on its input for real."""

import sys

import msgspec

from pannier.engine.llama import devices, loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.library import lib
from pannier.planner.plan import Files, Plan


def load(files, plan):
    """After a full batch: what llama.cpp says it holds, and what each worker says it has given."""
    model = loading.load_model(files, plan.placement)
    context = Context(model, plan.shape, threads=1, adapters=(), workspace_bytes=0)
    projector = files.projector and loading.load_projector(files, model, plan.placement, threads=1)
    context.logits([([0] * plan.shape.batch_tokens, 0, 0, 1)])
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


def attempt(files, plan):
    try:
        return load(files, plan)
    except loading.AllocationError as error:
        return {"failed": error.device_id}


if __name__ == "__main__":
    loads = msgspec.json.decode(sys.stdin.buffer.read(), type=list[tuple[Files, Plan]])
    sys.stdout.buffer.write(msgspec.json.encode([attempt(*each) for each in loads]))
