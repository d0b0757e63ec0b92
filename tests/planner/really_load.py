"""Run as a script, since a process keeps its workers to itself until it ends. Loads each plan on its input for real."""

import sys

import llama_cpp
import msgspec

from pannier.engine.llama import ggml, loading, native
from pannier.planner.plan import Files, Plan


def load(files, plan):
    """After a full batch: what llama.cpp says it holds, and what each worker says it has given."""
    model = loading.load_model(files, plan.placement)
    context = loading.new_context(model, plan.shape, threads=1)
    projector = files.projector and loading.load_projector(files, model, plan.placement, threads=1)
    tokens = (llama_cpp.llama_token * plan.shape.batch_tokens)()
    assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(tokens))) == 0
    llama_cpp.llama_synchronize(context)
    memory = {device_id: ggml.memory(native.device(device_id)) for device_id in plan.placement.device_ids}
    result = {
        "allocated": loading.allocated(context),
        "given": {key: total - free for key, (free, total) in memory.items()},
    }
    if projector:
        llama_cpp.mtmd_cpp.mtmd_free(projector)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return result


def attempt(files, plan):
    try:
        return load(files, plan)
    except loading.AllocationError as error:
        return {"failed": error.device_id}


if __name__ == "__main__":
    loads = msgspec.json.decode(sys.stdin.buffer.read(), type=list[tuple[Files, Plan]])
    sys.stdout.buffer.write(msgspec.json.encode([attempt(*each) for each in loads]))
