"""Turning a placement and a shape into llama.cpp's model, context and projector. Dry runs take the same path."""

import ctypes
import os
import re
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_void_p
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import mtmd_cpp

from pannier.engine.llama import ggml, native
from pannier.errors import RunnerError
from pannier.planner.blame import cause, culprit
from pannier.planner.plan import HOST, ContextShape, Files, Placement

EXPERT_TENSOR = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"

_LOAD_MODES = {
    None: llama_cpp.LLAMA_LOAD_MODE_AUTO,
    True: llama_cpp.LLAMA_LOAD_MODE_MMAP,
    False: llama_cpp.LLAMA_LOAD_MODE_NONE,
}
_memory_breakdown = ggml.function("llama", "_Z26llama_get_memory_breakdownPK13llama_context", native.Map, c_void_p)


class _Loaded(NamedTuple):
    files: Files
    placement: Placement
    arrays: object  # llama.cpp keeps pointers to them


_loaded: dict[int, _Loaded] = {}


class AllocationError(RunnerError):
    """A device could not give the memory that was asked of it. Another plan may succeed."""

    def __init__(self, device_id: str | None) -> None:
        super().__init__(f"{device_id or 'a device'} could not give the memory that was planned")
        self.device_id = device_id


class _Override(ctypes.Structure):
    _fields_ = [("pattern", c_char_p), ("buffer_type", c_void_p)]


def load_model(
    files: Files,
    placement: Placement,
    *,
    dry: bool = False,
    use_mmap: bool | None = None,
    progress: Callable[[float], None] | None = None,
) -> llama_cpp.llama_model_p:
    """Load the weights, reporting the fraction done. A dry load reads the header and allocates nothing."""
    with native.complaints() as complaints:
        params = llama_cpp.llama_model_default_params()
        params.no_alloc = dry
        params.load_mode = _LOAD_MODES[False if dry else use_mmap]
        params.progress_callback = _progress_callback(llama_cpp.llama_progress_callback, progress)
        params.kv_overrides = _key_overrides(files)
        arrays = _place(params, placement)
        shards = [os.fsencode(path) for path in (files.weights, *files.more_weights)]
        paths: Any = (c_char_p * len(shards))(*shards)
        model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_splits(paths, len(shards), params)
    if not model:
        raise _failure("the model", complaints, placement)
    _loaded[model] = _Loaded(files, placement, (params, arrays))
    return model


def _key_overrides(files: Files) -> Any:
    entries = (llama_cpp.llama_model_kv_override * (len(files.overrides) + 1))()
    for entry, (key, value) in zip(entries, files.overrides, strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, float):
            entry.tag, entry.value.val_f64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            entry.tag, entry.value.val_i64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return entries


def _place(params: Any, placement: Placement) -> object:
    """Write the placement into a model's parameters, and return the arrays that they now point to."""
    counts = [count for _, count in placement.layers]
    devices = (c_void_p * (len(counts) + 1))(*(_device(device_id) for device_id, _ in placement.layers))
    params.devices = ctypes.addressof(devices)
    params.tensor_split = (c_float * llama_cpp.llama_max_devices())(*counts)
    params.n_gpu_layers = sum(counts)
    # Any override, even one that matches nothing, also turns pipeline parallelism off. That would cost four copies
    # of every input on every device, and gains nothing when a batch is never split.
    layers = "|".join(map(str, range(placement.host_experts)))
    experts = _Override(rf"^blk\.({layers}){EXPERT_TENSOR}".encode(), ggml.cpu_buffer_type())
    overrides = (_Override * 2)(experts) if placement.host_experts or len(counts) > 1 else (_Override * 1)()
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    return devices, overrides


def _device(device_id: str) -> int:
    if (device := native.device(device_id)) is None:
        raise AllocationError(device_id)
    return device


def _progress_callback(prototype: Any, progress: Callable[[float], None] | None) -> Any:
    def report(fraction: float, _: object) -> bool:
        if progress:
            progress(fraction)
        return True

    return prototype(report)


def new_context(model: llama_cpp.llama_model_p, shape: ContextShape, threads: int) -> llama_cpp.llama_context_p:
    """Make a context with one pool of tokens for all sequences."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = shape.pool_tokens
    params.n_batch = params.n_ubatch = shape.batch_tokens
    params.n_seq_max = shape.slots
    params.n_rs_seq = shape.rollback_tokens
    params.n_outputs_max = shape.max_outputs
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = ggml.type_named(shape.cache_type)
    params.flash_attn_type = _attention_mode(shape)
    params.embeddings = is_pooling(model)
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    with native.complaints() as complaints:
        context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise _failure("the model's context", complaints, _loaded[model].placement)
    return context


def _attention_mode(shape: ContextShape) -> int:
    """Automatic is on, unless a device lacks the kernel; forcing it there would move attention to the CPU."""
    if not shape.flash_attention:
        return llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return (
        llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO if shape.cache_type == "f16" else llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    )


def is_pooling(model: llama_cpp.llama_model_p) -> bool:
    """Whether the model embeds or scores whole passages, rather than generating."""
    pooling = _metadata(model, f"{_metadata(model, 'general.architecture')}.pooling_type")
    return pooling.isdecimal() and int(pooling) != llama_cpp.LLAMA_POOLING_TYPE_NONE


def _metadata(model: llama_cpp.llama_model_p, key: str) -> str:
    if key in (overrides := dict(_loaded[model].files.overrides)):
        return str(overrides[key])
    value = ctypes.create_string_buffer(128)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def projector_params(image_max_tokens: int, threads: int) -> mtmd_cpp.mtmd_context_params:
    """Parameters for a projector on the host. Its warm-up computes nothing; it claims the largest image's memory."""
    params: mtmd_cpp.mtmd_context_params = mtmd_cpp.mtmd_context_params_default()
    params.use_gpu = False
    params.print_timings = False
    params.warmup = True
    params.n_threads = threads
    params.image_max_tokens = image_max_tokens or -1
    return params


def load_projector(
    files: Files,
    model: llama_cpp.llama_model_p,
    placement: Placement,
    threads: int,
    progress: Callable[[float], None] | None = None,
) -> mtmd_cpp.mtmd_context_p:
    assert files.projector is not None
    with native.complaints() as complaints:
        params = projector_params(placement.image_max_tokens, threads)
        params.progress_callback = _progress_callback(mtmd_cpp.mtmd_progress_callback, progress)
        if placement.projector_device != HOST:
            params.use_gpu, params.device = True, c_void_p(_device(placement.projector_device))
        projector: mtmd_cpp.mtmd_context_p | None = mtmd_cpp.mtmd_init_from_file(
            os.fsencode(files.projector), model, params
        )
    # A warm-up that finds no memory only says so in the log, and leaves the failure to the first image.
    if not projector or culprit("".join(complaints), placement):
        raise _failure("the projector", complaints, placement)
    return projector


def allocated(context: llama_cpp.llama_context_p) -> dict[str, tuple[int, int, int]]:
    """Bytes of weights, cache and compute by device id. After a dry load, what would be allocated."""
    totals = {HOST: (0, 0, 0)}
    for buffer_type, weights, cache, compute in _memory_breakdown(context).rows(3):
        device_id = native.owner(buffer_type)
        before = totals.get(device_id, (0, 0, 0))
        totals[device_id] = (before[0] + weights, before[1] + cache, before[2] + compute)
    return totals


def _failure(what: str, complaints: list[str], placement: Placement) -> RunnerError:
    log = "".join(complaints)
    device_id = culprit(log, placement)
    if device_id or re.search(r"(failed|unable) to allocate|out of memory", log):
        return AllocationError(device_id)
    return RunnerError(f"llama.cpp cannot load {what}: {cause(log)}")
