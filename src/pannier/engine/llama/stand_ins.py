"""Devices that exist only for dry runs: for workers, which serve one client at a time, and for cards that are absent.

Each is ggml's CPU device with a memory of its own, so llama.cpp splits weights and graphs as it would for a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pannier.engine.llama import devices
from pannier.engine.llama.library import Pointer, callback, ffi, lib, text

# A local card borrows the host's weights for a batch of at least this many rows, and needs room to do so.
_OFFLOAD_ROWS = 32
_BATCH_AXES = {"MUL_MAT": 1, "MUL_MAT_ID": 2, "ROPE": 2}


class StandIn:
    """Answers to its name as a device id. Must outlive every model that is placed on it."""

    def __init__(self, name: str, *, local: bool) -> None:
        self._name = ffi.new("char[]", name.encode())
        self.device = ffi.new("device_p", devices.cpu()[0])
        self._memory = memory = ffi.new("buffer_type_p", lib.ggml_backend_cpu_buffer_type()[0])
        slots: dict[str, Any] = {
            "get_name": lambda _: self._name,
            "get_type": lambda _: lib.GGML_BACKEND_DEVICE_TYPE_GPU,
            "get_props": self._describe,
            "init_backend": self._new_backend,
            "get_buffer_type": lambda _: memory,
            "supports_buft": lambda _, other: other == memory,
        }
        if local:
            slots["get_host_buffer_type"] = lambda _: lib.ggml_backend_cpu_buffer_type()
            slots["offload_op"] = lambda _, tensor: _batch_rows(tensor) >= _OFFLOAD_ROWS
        self._callbacks = [callback(self.device.iface, slot, function) for slot, function in slots.items()]
        self._callbacks.append(callback(memory.iface, "get_name", lambda _: self._name))
        self.device.iface.buffer_from_host_ptr = memory.iface.is_host = ffi.NULL
        memory.device = self.device
        devices.substitute(name, self.device)

    @contextmanager
    def itemised(self) -> Iterator[list[tuple[str, int]]]:
        """Collect the name and size of each tensor that llama.cpp counts against this device meanwhile."""
        tensors: list[tuple[str, int]] = []

        def size(_: Pointer, tensor: Pointer) -> int:
            tensors.append((text(lib.ggml_get_name(tensor)), lib.ggml_nbytes(tensor)))
            return tensors[-1][1]

        _kept = callback(self._memory.iface, "get_alloc_size", size)
        try:
            yield tensors
        finally:
            self._memory.iface.get_alloc_size = ffi.NULL

    def _describe(self, _: Pointer, properties: Pointer) -> None:
        properties.name = properties.description = self._name  # ggml has cleared the rest
        properties.type = lib.GGML_BACKEND_DEVICE_TYPE_GPU

    def _new_backend(self, _: Pointer, __: Pointer) -> Pointer:
        backend = lib.ggml_backend_dev_init(devices.cpu(), ffi.NULL)
        backend.device = self.device
        return backend


def _batch_rows(tensor: Pointer) -> int:
    operation = text(lib.ggml_op_desc(tensor))
    if operation in _BATCH_AXES:
        return int(tensor.ne[_BATCH_AXES[operation]])
    return 0 if operation == "GET_ROWS" else int(lib.ggml_nrows(tensor))
