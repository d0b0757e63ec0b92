"""ggml's devices, and the planner's ids for them."""

import os
from typing import Any

from pannier.devices.gpus import usable_names
from pannier.devices.readings import GpuReading
from pannier.engine.llama.library import Pointer, ffi, lib, load_backends, text
from pannier.errors import PannierError
from pannier.planner.plan import HOST, is_cuda, worker_of

_by_id: dict[str, Pointer] = {}


def cpu() -> Pointer:
    load_backends()
    return lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)


def all_gpus() -> list[Pointer]:
    """This machine's cards and integrated GPUs."""
    load_backends()
    kinds = lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU
    devices = map(lib.ggml_backend_dev_get, range(lib.ggml_backend_dev_count()))
    return [device for device in devices if lib.ggml_backend_dev_type(device) in kinds]


def gpus() -> list[Pointer]:
    """This machine's cards, or its integrated GPUs if it has none."""
    found = all_gpus()
    return [gpu for gpu in found if lib.ggml_backend_dev_type(gpu) == lib.GGML_BACKEND_DEVICE_TYPE_GPU] or found


def usable_gpus(use_integrated: bool | None) -> list[Pointer]:
    """Those of `gpus` that OLLAMA_IGPU_ENABLE leaves. On CUDA this makes a context."""
    readings = [properties(gpu) for gpu in gpus()]
    usable = usable_names(readings, use_integrated)
    return [gpu for gpu, reading in zip(gpus(), readings, strict=True) if reading.name in usable]


def properties(device: Pointer) -> GpuReading:
    """On CUDA this makes a context."""
    lib.ggml_backend_dev_get_props(device, found := ffi.new("struct ggml_backend_dev_props *"))
    integrated = lib.ggml_backend_dev_type(device) == lib.GGML_BACKEND_DEVICE_TYPE_IGPU
    name = text(lib.ggml_backend_dev_name(device))
    return GpuReading(name, text(found.description), *memory(device), integrated, text(found.device_id))


def memory(device: Pointer) -> tuple[int, int]:
    """Free and total bytes. On CUDA this makes a context."""
    sizes = ffi.new("size_t[2]")
    lib.ggml_backend_dev_memory(device, sizes, sizes + 1)
    return sizes[0], sizes[1]


def procedure(backend: str, name: str) -> Any:
    """A function that a backend gives out by name, whether it was linked in or loaded later."""
    load_backends()
    if not (registry := lib.ggml_backend_reg_by_name(backend.encode())):
        raise PannierError(f"llama.cpp was built without {backend}; `pannier engine install` gets a build that has it")
    return ffi.cast(f"{name}_f", lib.ggml_backend_reg_get_proc_address(registry, name.encode()))


def find(device_id: str) -> Pointer | None:
    """ggml's device for one of the planner's ids, or None if this process cannot reach it."""
    load_backends()
    if device_id not in _by_id and (found := _look_up(device_id)):
        _by_id[device_id] = found
    return _by_id.get(device_id)


def substitute(device_id: str, stand_in: Pointer) -> None:
    """From now on, let another device answer to this id."""
    _by_id[device_id] = stand_in


def owner(buffer_type: Pointer) -> str:
    """The id of the device whose memory a type of buffer takes. A card's pinned buffers take the host's."""
    holder = lib.ggml_backend_buft_get_device(buffer_type)
    if not holder:
        return HOST
    if lib.ggml_backend_buft_is_host(buffer_type) and buffer_type != lib.ggml_backend_dev_buffer_type(holder):
        return HOST
    return next((device_id for device_id, known in _by_id.items() if known == holder), HOST)


def buffer_name(device_id: str) -> str:
    """What the log calls the buffers of a device that has been found."""
    return text(lib.ggml_backend_buft_name(lib.ggml_backend_dev_buffer_type(_by_id[device_id])))


def _look_up(device_id: str) -> Pointer | None:
    if worker := worker_of(device_id):
        return _connect(*worker)
    name = device_id
    if is_cuda(device_id):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        name = f"CUDA{visible.index(device_id)}" if device_id in visible else name
    return lib.ggml_backend_dev_by_name(name.encode())


def _connect(address: str, index: int) -> Pointer | None:
    """Waits if the worker is serving another client. None if it does not answer."""
    registry = procedure("RPC", "ggml_backend_rpc_add_server")(address.encode())
    if not registry or index >= lib.ggml_backend_reg_dev_count(registry):
        return None
    device = lib.ggml_backend_reg_dev_get(registry, index)
    # A backend holds the connection open. Without one the worker is free for others between any two calls.
    return device if lib.ggml_backend_dev_init(device, ffi.NULL) else None
