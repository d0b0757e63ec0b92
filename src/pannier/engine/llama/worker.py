"""Offering this machine's devices to a server elsewhere, through llama.cpp's RPC, within a capacity."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

from pannier.engine.llama import ggml
from pannier.planner.reserves import FIRST_TIME_GPU_BYTES


class _Offer(ABC):
    """A device whose reports and allocations pass through us, so that it never gives more than it says it has."""

    def __init__(self, device: int, capacity: int) -> None:
        self.device, self.capacity = device, capacity
        self.name: str = ggml.device_name(device).decode()
        slots = ggml.Device.from_address(device)
        memory = ggml.BufferType.from_address(ggml.device_buffer_type(device))
        self._report_unlimited = ggml.ReportMemory(slots.get_memory)
        self._allocate_unlimited = ggml.AllocateBuffer(memory.alloc_buffer)
        self._callbacks = ggml.ReportMemory(self._report), ggml.AllocateBuffer(self._allocate)
        slots.get_memory, memory.alloc_buffer = (ctypes.cast(each, c_void_p).value for each in self._callbacks)

    @abstractmethod
    def free_bytes(self) -> int: ...

    def _report(self, _: int, free: Any, total: Any) -> None:
        free[0], total[0] = max(0, self.free_bytes()), self.capacity

    def _allocate(self, buffer_type: int, size: int) -> int | None:
        return self._allocate_unlimited(buffer_type, size) if size <= self.free_bytes() else None


class _CpuOffer(_Offer):
    """Counts its buffers: the kernel would promise any amount, and kill the worker later."""

    def __init__(self, capacity: int | None, host_free: Callable[[], int]) -> None:
        super().__init__(ggml.device_by_type(ggml.CPU), capacity or host_free())
        self._host_free = host_free
        self._buffers: dict[int, tuple[int, Any]] = {}  # size, and the function that really frees it
        self._on_free = ggml.FreeBuffer(self._free)

    def free_bytes(self) -> int:
        return min(self.capacity - sum(size for size, _ in self._buffers.values()), self._host_free())

    def _allocate(self, buffer_type: int, size: int) -> int | None:
        if buffer := super()._allocate(buffer_type, size):
            slots = ggml.Buffer.from_address(buffer)
            self._buffers[buffer] = size, ggml.FreeBuffer(slots.free_buffer)
            slots.free_buffer = ctypes.cast(self._on_free, c_void_p).value
        return buffer

    def _free(self, buffer: int) -> None:
        self._buffers.pop(buffer)[1](buffer)


class _GpuOffer(_Offer):
    """Goes by the card's own figures: a GPU backend knows its buffers by their functions, so those must stay."""

    def __init__(self, device: int, capacity: int | None) -> None:
        free, total = ggml.memory(device)
        # The driver's share is kept back here, since the server cannot see what it takes.
        super().__init__(device, max(0, min(capacity or free, free - FIRST_TIME_GPU_BYTES)))
        self._used_at_start = total - free

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._report_unlimited(self.device, ctypes.byref(free), ctypes.byref(total))
        taken = max(0, total.value - free.value - self._used_at_start)
        return min(self.capacity - taken, free.value)


class Worker:
    """This machine's GPUs, or its CPU if it has none. `capacity` limits each of them."""

    def __init__(self, capacity: int | None, host_free: Callable[[], int]) -> None:
        self._serve = ggml.worker_server()
        gpus: list[_Offer] = [_GpuOffer(gpu, capacity) for gpu in ggml.gpus()]
        self._offers = gpus or [_CpuOffer(capacity, host_free)]

    def offered(self) -> dict[str, int]:
        """Free bytes by device name."""
        return {offer.name: ggml.memory(offer.device)[0] for offer in self._offers}

    def serve(self, address: str, threads: int) -> None:
        """Serve one client after another at an IPv4 address. Returns only if the socket fails."""
        devices = (c_void_p * len(self._offers))(*(offer.device for offer in self._offers))
        self._serve(address.encode(), None, threads, len(devices), devices)
