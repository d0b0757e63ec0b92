"""Which of the GPUs that ggml lists to use, and whose memory each one takes. NVIDIA's under CUDA are in `nvidia`."""

import platform
import re
import sys
from collections.abc import Sequence

import psutil
from msgspec.structs import replace

from pannier.devices import linux, macos, windows
from pannier.devices.readings import GpuReading
from pannier.planner.plan import Device

# Chips that are built for their GPU: Ryzen AI Max, and NVIDIA's own systems.
_STRONG = re.compile(r"Radeon(\(TM\))? 80[456]\dS|GFX1151|STRIX_HALO|NVIDIA", re.IGNORECASE)
# Nobody sets this much aside for a desktop, and the host can no longer use it.
_SET_ASIDE_FOR_MODELS_BYTES = 8 << 30


def devices(readings: Sequence[GpuReading], use_integrated: bool | None) -> list[Device]:
    """The planner's devices, with what only the system knows of them."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return [apple_gpu(gpu, macos.gpu_used_bytes()) for gpu in readings]
    host_bytes = psutil.virtual_memory().total
    return [
        integrated_gpu(gpu, _dedicated_bytes(gpu), host_bytes, use_integrated) if gpu.integrated else _device(gpu)
        for gpu in readings
        if not (gpu.integrated and use_integrated is False)
    ]


def usable_names(readings: Sequence[GpuReading], use_integrated: bool | None) -> set[str]:
    """Those that a server would use, for a worker to offer. Under CUDA, every integrated GPU is a strong one."""
    strong = {gpu.name for gpu in readings if gpu.name.startswith("CUDA") and use_integrated is not False}
    return strong | {device.id for device in devices(readings, use_integrated) if not device.problem}


def apple_gpu(gpu: GpuReading, used_bytes: int) -> Device:
    """Metal's limit holds for the whole system, but its free figure counts only the process that asks."""
    free = max(0, min(gpu.free_bytes, gpu.total_bytes - used_bytes))
    return replace(_device(gpu), free_bytes=free, shares_host=True)


def integrated_gpu(gpu: GpuReading, dedicated_bytes: int, host_bytes: int, wanted: bool | None) -> Device:
    """Unless it is wanted, only a strong one has room. The others read memory no faster than the CPU does."""
    if wanted or dedicated_bytes >= _SET_ASIDE_FOR_MODELS_BYTES or _STRONG.search(gpu.description):
        return _with_its_pool(gpu, dedicated_bytes, host_bytes)
    problem = f"{gpu.description} is an integrated GPU; set OLLAMA_IGPU_ENABLE=1 to use it, or 0 to hide it"
    return replace(_device(gpu), free_bytes=0, problem=problem)


def _with_its_pool(gpu: GpuReading, dedicated_bytes: int, host_bytes: int) -> Device:
    """It has the larger of two pools: what the firmware set aside, which the host never sees, or what the host lends.

    Vulkan reports the sum of the two. ROCm reports the one that it allocates from.
    """
    borrowable = gpu.total_bytes - dedicated_bytes if gpu.name.startswith("Vulkan") else gpu.total_bytes
    if dedicated_bytes < min(borrowable, host_bytes):
        return replace(_device(gpu), shares_host=True)
    total, used = min(gpu.total_bytes, dedicated_bytes), gpu.total_bytes - gpu.free_bytes
    return replace(_device(gpu), free_bytes=max(0, total - used), total_bytes=total)


def _device(gpu: GpuReading) -> Device:
    problem = "" if gpu.total_bytes else "it reports no memory"
    return Device(gpu.name, gpu.name, gpu.free_bytes, gpu.total_bytes, problem=problem)


def _dedicated_bytes(gpu: GpuReading) -> int:
    if sys.platform == "win32":
        return windows.dedicated_bytes(gpu.description)
    return linux.dedicated_bytes(gpu.pci_address)
