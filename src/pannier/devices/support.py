"""Which GPUs this machine has, which of them the engine cannot use, and the command that would change that."""

import platform
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pannier.devices import linux, nvidia, windows

_NAMES = {
    "cpu": "CPU",
    "rpc": "RPC",
    "cuda": "CUDA",
    "rocm": "ROCm",
    "metal": "Metal",
    "vulkan": "Vulkan",
    "sycl": "SYCL",
}
_AMD, _INTEL = 0x1002, 0x8086


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    backends: tuple[str, ...]  # those that can drive it, the best first


def gpus() -> list[Gpu]:
    """The most capable kind first. No GPU context is made and no child started."""
    cards = Counter(nvidia.names())
    if sys.platform == "win32":
        vendors = windows.gpu_vendors()
    else:
        vendors = linux.gpu_vendors()
    named = " and ".join(f"the {name}" if count == 1 else f"{count} x {name}" for name, count in cards.items())
    candidates = [
        (bool(cards), Gpu(named, ("cuda", "vulkan"))),
        (sys.platform == "darwin" and platform.machine() == "arm64", Gpu("the Apple GPU", ("metal",))),
        (_AMD in vendors, Gpu("the AMD GPU", ("rocm", "vulkan"))),
        (_INTEL in vendors, Gpu("the Intel GPU", ("vulkan", "sycl"))),
    ]
    return [gpu for present, gpu in candidates if present]


def as_typed(built: Collection[str]) -> set[str]:
    """ggml's names for backends, as `pannier engine install` takes them."""
    return {"rocm" if backend == "hip" else backend for backend in built}


def as_written(built: Collection[str]) -> str:
    return ", ".join(_NAMES.get(backend, backend) for backend in sorted(as_typed(built)))


def warnings(built: Collection[str], gpus: Sequence[Gpu], *, needs_rpc: bool, own_build: bool) -> list[str]:
    """Only the first GPU matters: beside a card that works, the processor's own graphics are no loss."""
    if gpus and as_typed(built).isdisjoint(gpus[0].backends):
        problem = f"The engine cannot use {gpus[0].name}."
        if own_build:
            return [f"{problem} Build it with {_NAMES[gpus[0].backends[0]]}, or unset PANNIER_ENGINE."]
        commands = [f"`pannier engine install {backend}`" for backend in gpus[0].backends if backend != "sycl"]
        return [f"{problem} Run {' or '.join(commands)}."]
    if needs_rpc and "rpc" not in built:
        remedy = "Build it with -DGGML_RPC=ON" if own_build else "Run `pannier engine install`"
        return [f"The engine cannot use workers. {remedy}."]
    return []
