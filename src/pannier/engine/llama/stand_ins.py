"""Devices that exist only for dry runs: for workers, which serve one client at a time, and for cards that are absent.

Each is ggml's CPU device with a memory of its own, so llama.cpp splits weights and graphs as it would for a GPU.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_void_p
from typing import Any

from pannier.engine.llama import ggml

# A local card borrows the host's weights for a batch of at least this many rows, and needs room to do so.
_OFFLOAD_ROWS = 32
_BATCH_AXES = {b"MUL_MAT": 1, b"MUL_MAT_ID": 2, b"ROPE": 2}


class StandIn:
    """Must outlive every model that is placed on it."""

    def __init__(self, name: str, *, local: bool) -> None:
        self._cpu = ggml.device_by_type(ggml.CPU)
        self._name = ctypes.create_string_buffer(name.encode())
        self._callbacks: list[object] = []
        self._device = ggml.Device.from_buffer_copy(ggml.Device.from_address(self._cpu))
        self._memory = ggml.BufferType.from_buffer_copy(ggml.BufferType.from_address(ggml.cpu_buffer_type()))
        self.address = ctypes.addressof(self._device)
        memory = ctypes.addressof(self._memory)

        device = self._device
        device.get_name = self._memory.get_name = self._slot(lambda _: ctypes.addressof(self._name), c_void_p)
        device.get_type = self._slot(lambda _: ggml.GPU, c_int)
        device.get_props = self._slot(self._describe, None, POINTER(ggml.Properties))
        device.init_backend = self._slot(self._new_backend, c_void_p, c_void_p)
        device.get_buffer_type = self._slot(lambda _: memory, c_void_p)
        device.supports_buft = self._slot(lambda _, other: other == memory, c_bool, c_void_p)
        device.buffer_from_host_ptr = None
        if local:
            device.get_host_buffer_type = self._slot(lambda _: ggml.cpu_buffer_type(), c_void_p)
            device.offload_op = self._slot(lambda _, tensor: _batch_rows(tensor) >= _OFFLOAD_ROWS, c_bool, c_void_p)
        self._memory.is_host = None
        self._memory.device = self.address

    @contextmanager
    def itemised(self) -> Iterator[list[tuple[str, int]]]:
        """Collect the name and size of each tensor that llama.cpp counts against this device meanwhile."""
        tensors = []

        def size(_: int, tensor: int) -> int:
            tensors.append((ggml.tensor_name(tensor).decode(errors="replace"), ggml.tensor_bytes(tensor)))
            return int(tensors[-1][1])

        self._memory.get_alloc_size = self._slot(size, c_size_t, c_void_p)
        try:
            yield tensors
        finally:
            self._memory.get_alloc_size = None

    def _slot(self, function: Callable[..., object], result: Any, *arguments: Any) -> int | None:
        self._callbacks.append(callback := CFUNCTYPE(result, c_void_p, *arguments)(function))
        return ctypes.cast(callback, c_void_p).value

    def _describe(self, _: int, properties: Any) -> None:
        name = ctypes.addressof(self._name)
        properties[0] = ggml.Properties(name, name, type=ggml.GPU)

    def _new_backend(self, _: int, __: int) -> int:
        backend: int = ggml.new_backend(self._cpu, None)
        ggml.Backend.from_address(backend).device = self.address
        return backend


def _batch_rows(tensor: int) -> int:
    operation = ggml.tensor_operation(tensor)
    if operation in _BATCH_AXES:
        return int(ggml.Tensor.from_address(tensor).ne[_BATCH_AXES[operation]])
    return 0 if operation == b"GET_ROWS" else int(ggml.tensor_rows(tensor))
