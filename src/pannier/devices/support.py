"""Which GPUs this machine has, which of them the engine cannot use, and the command that would change that."""

import platform
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pannier.devices import linux, nvidia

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
    vendors = _vendors()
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


if sys.platform == "win32":
    import winreg

    def _vendors() -> set[int]:
        """The PCI vendors of the display adapters that have a driver."""
        found = set()
        drivers = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, drivers) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    device_id = winreg.QueryValueEx(adapter, "MatchingDeviceId")[0]
                    found |= {int(vendor, 16) for vendor in re.findall(r"ven_([0-9a-f]{4})", device_id.lower())}
        return found

else:
    _vendors = linux.gpu_vendors
