"""Turning a placement and a shape into llama.cpp's model, context and projector. Dry runs take the same path."""

import os
import re
from collections.abc import Callable

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import acceleration, cpp, devices, huge_pages, log, logged_sizes
from pannier.engine.llama.library import Pointer, ffi, lib, text
from pannier.engine.llama.model import Model
from pannier.engine.llama.names import type_named
from pannier.errors import RunnerError
from pannier.planner.blame import cause, culprit
from pannier.planner.plan import HOST, ContextShape, Files, Placement

EXPERT_TENSOR = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"

_UNKNOWN = re.compile(r"unknown (?:model )?(architecture|pre-tokenizer|projector)(?: type)?: '?([^'\n]{1,80})")

_contexts: dict[Pointer, tuple[Model, str]] = {}  # with the log of their making


class AllocationError(RunnerError):
    """A device could not give the memory that was asked of it. Another plan may succeed."""

    def __init__(self, device_id: str | None) -> None:
        super().__init__(f"{device_id or 'a device'} could not give the memory that was planned")
        self.device_id = device_id


def load_model(
    files: Files,
    placement: Placement,
    *,
    dry: bool = False,
    with_head: bool = False,
    use_mmap: bool | None = None,
    progress: Callable[[float], None] | None = None,
) -> Model:
    """Load the weights, reporting the fraction done. A dry load reads the header and allocates nothing."""
    capabilities.of_current_build()  # raises if the build would misread the parameters
    modes = {None: lib.LLAMA_LOAD_MODE_AUTO, True: lib.LLAMA_LOAD_MODE_MMAP, False: lib.LLAMA_LOAD_MODE_NONE}
    with log.capture() as captured:
        params = lib.llama_model_default_params()
        params.no_alloc, params.load_mtp = dry, with_head
        params.load_mode = modes[False if dry else use_mmap]
        params.progress_callback = reporter = _reporter(progress)
        params.kv_overrides = overrides = _key_overrides(files)
        kept = reporter, overrides, _place(params, placement)
        shards = [ffi.new("char[]", os.fsencode(path)) for path in (files.weights, *files.more_weights)]
        with acceleration.without_needless_repacking():
            pointer = lib.llama_model_load_from_splits(shards, len(shards), params)
    if not pointer:
        raise failure("the model", captured.complaints, placement)
    if not dry:
        huge_pages.gather_soon((files.weights, *files.more_weights))
    packed = None if dry else acceleration.packed_weights(placement)
    return Model(pointer, files, placement, logged_sizes.kept(captured.text), kept, packed)


def _key_overrides(files: Files) -> Pointer:
    entries = ffi.new("struct llama_model_kv_override[]", len(files.overrides) + 1)
    for entry, (key, value) in zip(entries, files.overrides, strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, float):
            entry.tag, entry.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            entry.tag, entry.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return entries


def _place(params: Pointer, placement: Placement) -> object:
    """Write the placement into a model's parameters, and return the arrays that they now point to."""
    counts = [count for _, count in placement.layers]
    params.devices = used = ffi.new("device_p[]", [*(_device(each) for each, _ in placement.layers), ffi.NULL])
    params.tensor_split = split = ffi.new(f"float[{lib.llama_max_devices()}]", counts)
    params.n_gpu_layers = sum(counts)
    params.tensor_buft_overrides = overrides = ffi.new("struct llama_model_tensor_buft_override[2]")
    layers = "|".join(map(str, range(placement.host_experts)))
    experts = ffi.new("char[]", rf"^blk\.({layers}){EXPERT_TENSOR}".encode())
    # Any override, even one that matches nothing, also turns pipeline parallelism off. That would cost four copies
    # of every input on every device, and gains nothing when a batch is never split.
    if placement.host_experts or len(counts) > 1:
        overrides[0] = experts, lib.ggml_backend_cpu_buffer_type()
    return used, split, overrides, experts


def _device(device_id: str) -> Pointer:
    if (device := devices.find(device_id)) is None:
        raise AllocationError(device_id)
    return device


def _reporter(progress: Callable[[float], None] | None) -> Pointer:
    def report(fraction: float, _: Pointer) -> bool:
        if progress:
            progress(fraction)
        return True

    return ffi.callback("llama_progress_callback", report)


def new_context(model: Model, shape: ContextShape, threads: int, head_of: Pointer | None = None) -> Pointer:
    """Make a context with one KV pool for all sequences. With `head_of`, it runs the MTP head of that context."""
    params = lib.llama_context_default_params()
    params.n_ctx = shape.pool_tokens
    params.n_batch = params.n_ubatch = shape.batch_tokens
    params.n_seq_max = shape.slots
    params.n_rs_seq = shape.rollback_tokens
    params.n_outputs_max = params.n_outputs_max_per_seq = shape.max_outputs
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = type_named(shape.cache_type)
    params.flash_attn_type = _attention_mode(shape)
    params.embeddings = is_pooling(model)
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    if head_of:
        params.ctx_type, params.ctx_other = lib.LLAMA_CONTEXT_TYPE_MTP, head_of
    with log.capture() as captured:
        context = lib.llama_init_from_model(model.pointer, params)
    if not context:
        raise failure("the model's context", captured.complaints, model.placement)
    _contexts[context] = model, logged_sizes.kept(captured.text)
    return context


def context_log(context: Pointer) -> str:
    return _contexts[context][1]


def free_context(context: Pointer) -> None:
    del _contexts[context]
    lib.llama_free(context)


def _attention_mode(shape: ContextShape) -> int:
    """Automatic is on, unless a device lacks the kernel; forcing it there would move attention to the CPU."""
    if not shape.flash_attention:
        return int(lib.LLAMA_FLASH_ATTN_TYPE_DISABLED)
    return int(lib.LLAMA_FLASH_ATTN_TYPE_AUTO if shape.cache_type == "f16" else lib.LLAMA_FLASH_ATTN_TYPE_ENABLED)


def is_pooling(model: Model) -> bool:
    """Whether the model embeds or scores whole passages, rather than generating."""
    pooling = model.metadata(f"{model.metadata('general.architecture')}.pooling_type")
    return pooling.isdecimal() and int(pooling) != lib.LLAMA_POOLING_TYPE_NONE


def projector_params(image_max_tokens: int, threads: int) -> Pointer:
    """Parameters for a projector on the host. Its warm-up computes nothing; it claims a sample input's memory."""
    params = lib.mtmd_context_params_default()
    params.use_gpu = False
    params.print_timings = False
    params.warmup = True
    params.n_threads = threads
    params.image_max_tokens = image_max_tokens or -1
    return params


def load_projector(
    files: Files, model: Model, placement: Placement, threads: int, progress: Callable[[float], None] | None = None
) -> Pointer:
    assert files.projector is not None
    with log.capture() as captured:
        params = projector_params(placement.image_max_tokens, threads)
        params.image_min_tokens = placement.image_min_tokens or -1
        params.progress_callback = reporter = _reporter(progress)
        if placement.projector_device != HOST:
            params.use_gpu, params.device = True, _device(placement.projector_device)
        projector = lib.mtmd_init_from_file(os.fsencode(files.projector), model.pointer, params)
        del reporter  # only now: a struct does not keep it alive
    # A warm-up that finds no memory only says so in the log, and leaves the failure to the first image.
    if not projector or culprit(captured.complaints, placement):
        raise failure("the projector", captured.complaints, placement)
    return projector


def allocated(context: Pointer) -> dict[str, tuple[int, int, int]]:
    """Bytes of weights, cache and compute by device id.

    After a dry load, what would be allocated. Only a build with the memory breakdown can tell that.
    """
    if capabilities.has(Capability.MEMORY_BREAKDOWN):
        rows = [(devices.owner(buffer_type), sizes) for buffer_type, sizes in cpp.memory_breakdown(context)]
    else:
        model, made = _contexts[context]
        names = {devices.buffer_name(device_id): device_id for device_id, _ in model.placement.layers}
        rows = logged_sizes.buffers(model.log + made, names)
    totals = {HOST: (0, 0, 0)}
    for device_id, (weights, cache, compute) in rows:
        before = totals.get(device_id, (0, 0, 0))
        totals[device_id] = (before[0] + weights, before[1] + cache, before[2] + compute)
    return totals


def failure(what: str, complaints: str, placement: Placement) -> RunnerError:
    """Why llama.cpp did not load something, from its log."""
    if unknown := _UNKNOWN.search(complaints):
        return RunnerError(
            f"llama.cpp {text(lib.llama_version())} does not know the {unknown[1]} {unknown[2]!r}; "
            "update it with `pannier engine install --version latest`, then start the server again"
        )
    device_id = culprit(complaints, placement)
    if device_id or re.search(r"(failed|unable) to allocate|out of memory", complaints):
        return AllocationError(device_id)
    return RunnerError(f"llama.cpp cannot load {what}: {cause(complaints)}")
