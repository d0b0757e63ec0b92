"""The part of ggml's backend interface that the bindings lack. Light to import, for workers and probes."""

import ctypes
import functools
import itertools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from pannier import llama_build
from pannier.errors import PannierError

CPU, GPU, INTEGRATED_GPU = range(3)

ReportMemory = CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
AllocateBuffer = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
FreeBuffer = CFUNCTYPE(None, c_void_p)


def _pointers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names.split()]


# These mirror ggml-backend-impl.h, which is why the bindings are pinned exactly. Some are only a first part.
class Device(ctypes.Structure):
    _fields_ = _pointers(
        "get_name get_description get_memory get_type get_props init_backend get_buffer_type get_host_buffer_type "
        "buffer_from_host_ptr supports_op supports_buft offload_op event_new event_free event_synchronize reg context"
    )


class BufferType(ctypes.Structure):
    _fields_ = _pointers(
        "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size get_alloc_size get_alloc_size_n is_host "
        "device context"
    )


class Buffer(ctypes.Structure):
    _fields_ = _pointers("free_buffer")


class Backend(ctypes.Structure):
    _fields_ = [("guid", c_void_p), ("interface", c_void_p * 16), ("device", c_void_p)]


class Properties(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("capabilities", c_bool * 5),
    ]


class Tensor(ctypes.Structure):
    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("parameters", c_float * 16),
        ("flags", c_int),
        ("sources", c_void_p * 10),
        ("viewed", c_void_p),
        ("view_offset", c_size_t),
        ("data", c_void_p),
    ]


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(llama_build.libraries()[name]))


def function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    """A function of one of llama.cpp's libraries, with its types."""
    return CFUNCTYPE(result, *arguments)((name, _library(library)))


_device_count = function("ggml", "ggml_backend_dev_count", c_size_t)
_device_at = function("ggml", "ggml_backend_dev_get", c_void_p, c_size_t)
_device_memory = function("ggml-base", "ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_registry_size = function("ggml-base", "ggml_backend_reg_dev_count", c_size_t, c_void_p)
_registry_device = function("ggml-base", "ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
device_by_name = function("ggml", "ggml_backend_dev_by_name", c_void_p, c_char_p)
device_by_type = function("ggml", "ggml_backend_dev_by_type", c_void_p, c_int)
device_name = function("ggml-base", "ggml_backend_dev_name", c_char_p, c_void_p)
device_type = function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)
device_buffer_type = function("ggml-base", "ggml_backend_dev_buffer_type", c_void_p, c_void_p)
buffer_type_device = function("ggml-base", "ggml_backend_buft_get_device", c_void_p, c_void_p)
buffer_type_is_host = function("ggml-base", "ggml_backend_buft_is_host", c_bool, c_void_p)
buffer_is_host = function("ggml-base", "ggml_backend_buffer_is_host", c_bool, c_void_p)
cpu_buffer_type = function("ggml-base", "ggml_backend_cpu_buffer_type", c_void_p)
new_backend = function("ggml-base", "ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
_type_name = function("ggml-base", "ggml_type_name", c_char_p, c_int)
_operation_name = function("ggml-base", "ggml_op_name", c_char_p, c_int)
row_bytes = function("ggml-base", "ggml_row_size", c_size_t, c_int, c_int64)
tensor_name = function("ggml-base", "ggml_get_name", c_char_p, c_void_p)
tensor_bytes = function("ggml-base", "ggml_nbytes", c_size_t, c_void_p)
tensor_rows = function("ggml-base", "ggml_nrows", c_int64, c_void_p)
tensor_operation = function("ggml-base", "ggml_op_desc", c_char_p, c_void_p)


def type_named(name: str) -> int:
    return next(index for index in itertools.count() if _type_name(index) == name.encode())


def operation_named(name: str) -> int:
    return next(index for index in itertools.count() if _operation_name(index) == name.encode())


def gpus() -> list[int]:
    """This machine's GPUs. Integrated ones count only where there is no other."""
    devices = [_device_at(index) for index in range(_device_count())]
    discrete = [device for device in devices if device_type(device) == GPU]
    return discrete or [device for device in devices if device_type(device) == INTEGRATED_GPU]


def memory(device: int) -> tuple[int, int]:
    """Free and total bytes. On CUDA this makes a context."""
    free, total = c_size_t(), c_size_t()
    _device_memory(device, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def worker_device(address: str, index: int) -> int | None:
    """Connect to a worker, and wait for it if it is serving another client. None if it does not answer."""
    # A backend holds the connection open. Without one the worker is free for others between any two calls.
    if not _rpc("ggml_backend_rpc_init", c_void_p, c_char_p, c_uint32)(address.encode(), index):
        return None
    registry = _rpc("ggml_backend_rpc_add_server", c_void_p, c_char_p)(address.encode())
    return _registry_device(registry, index) if registry and index < _registry_size(registry) else None


def worker_server() -> Any:
    """The function that serves (address, cache folder, threads, device count, devices) until its socket fails."""
    return _rpc("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)


def _rpc(name: str, result: Any, *arguments: Any) -> Any:
    if "rpc" not in llama_build.backends():
        raise PannierError("llama.cpp was built without RPC; install it again with CMAKE_ARGS=-DGGML_RPC=ON")
    return function("ggml-rpc", name, result, *arguments)
