"""Offering this machine's devices to a server elsewhere, through llama.cpp's RPC, within a capacity."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import devices
from pannier.engine.llama.acceleration import Acceleration
from pannier.engine.llama.library import Pointer, callback, ffi, lib, text
from pannier.errors import PannierError
from pannier.planner.reserves import FIRST_TIME_GPU_BYTES
from pannier.settings import Settings


class _Offer(ABC):
    """A device whose reports and allocations pass through us, so that it never gives more than it says it has."""

    def __init__(self, device: Pointer, capacity: int) -> None:
        self.device, self.capacity = device, capacity
        self.name = text(lib.ggml_backend_dev_name(device))
        memory = lib.ggml_backend_dev_buffer_type(device).iface
        self._report_unlimited, self._allocate_unlimited = device.iface.get_memory, memory.alloc_buffer
        self._callbacks = (
            callback(device.iface, "get_memory", self._report),
            callback(memory, "alloc_buffer", self._allocate),
        )

    @abstractmethod
    def free_bytes(self) -> int: ...

    def _report(self, _: Pointer, free: Pointer, total: Pointer) -> None:
        free[0], total[0] = max(0, self.free_bytes()), self.capacity

    def _allocate(self, buffer_type: Pointer, size: int) -> Pointer:
        return self._allocate_unlimited(buffer_type, size) if size <= self.free_bytes() else ffi.NULL


class CpuOffer(_Offer):
    """Counts its buffers: the kernel would promise any amount, and kill the worker later."""

    def __init__(self, capacity: int | None, host_free: Callable[[], int]) -> None:
        super().__init__(devices.cpu(), capacity or host_free())
        self._host_free = host_free
        self._buffers: dict[Pointer, tuple[int, Pointer]] = {}  # size, and the function that really frees it
        self._on_free = ffi.callback("void (buffer_p)", self._free)

    def free_bytes(self) -> int:
        return min(self.capacity - sum(size for size, _ in self._buffers.values()), self._host_free())

    def _allocate(self, buffer_type: Pointer, size: int) -> Pointer:
        if buffer := super()._allocate(buffer_type, size):
            self._buffers[buffer] = size, buffer.iface.free_buffer
            buffer.iface.free_buffer = self._on_free
        return buffer

    def _free(self, buffer: Pointer) -> None:
        self._buffers.pop(buffer)[1](buffer)


class _GpuOffer(_Offer):
    """Goes by the card's own figures: a GPU backend knows its buffers by their functions, so those must stay."""

    def __init__(self, device: Pointer, capacity: int | None) -> None:
        free, total = devices.memory(device)
        # The driver's share is kept back here, since the server cannot see what it takes.
        super().__init__(device, max(0, min(capacity or free, free - FIRST_TIME_GPU_BYTES)))
        self._used_at_start = total - free

    def free_bytes(self) -> int:
        sizes = ffi.new("size_t[2]")
        self._report_unlimited(self.device, sizes, sizes + 1)
        free, total = sizes
        return int(min(self.capacity - max(0, total - free - self._used_at_start), free))


class Worker:
    """This machine's GPUs, or its CPU if it has none. `capacity` limits each of them."""

    def __init__(self, capacity: int | None, host_free: Callable[[], int]) -> None:
        if not capabilities.has(Capability.WORKER_LIMIT):
            raise PannierError(
                "this build of llama.cpp cannot hold a worker to the memory that it offers; "
                "run `pannier engine install` for the build that Pannier is tested with"
            )
        self._serve = devices.procedure("RPC", "ggml_backend_rpc_start_server")
        usable = devices.usable_gpus(Settings.from_env().integrated_gpus)
        gpus: list[_Offer] = [_GpuOffer(gpu, capacity) for gpu in usable]
        self._offers = gpus or [CpuOffer(capacity, host_free)]

    def offered(self) -> dict[str, int]:
        """Free bytes by device name."""
        return {offer.name: devices.memory(offer.device)[0] for offer in self._offers}

    def serve(self, address: str, threads: int) -> None:
        """Serve one client after another at an IPv4 address. Returns only if the socket fails."""
        offered = [offer.device for offer in self._offers]
        acceleration = Acceleration(threads)
        with acceleration.of_next_backend():
            self._serve(address.encode(), ffi.NULL, threads, len(offered), offered)
