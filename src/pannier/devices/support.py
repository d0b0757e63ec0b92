"""Which of this machine's GPUs the installed llama.cpp cannot use, and the command that would change that."""

import importlib.metadata
import platform
import shlex
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pannier import llama_build
from pannier.devices import linux, nvidia

_NAMES = {
    "cpu": "CPU",
    "rpc": "RPC",
    "cuda": "CUDA",
    "hip": "ROCm",
    "metal": "Metal",
    "vulkan": "Vulkan",
    "sycl": "SYCL",
}
_AMD, _INTEL = 0x1002, 0x8086


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    backends: tuple[str, ...]  # those that can drive it, the best first


@dataclass(frozen=True, slots=True)
class Support:
    backends: tuple[str, ...]  # as people write them
    warnings: tuple[str, ...]  # each ends in a command, on a line of its own


def check(*, needs_rpc: bool = False) -> Support:
    """Look at the build and the machine. No GPU context is made and no child started."""
    built = llama_build.backends()
    names = tuple(_NAMES.get(backend, backend) for backend in sorted(built))
    return Support(names, warnings(built, _gpus(), needs_rpc=needs_rpc))


def warnings(built: Collection[str], gpus: Sequence[Gpu], *, needs_rpc: bool) -> tuple[str, ...]:
    """Only the first GPU matters: beside a card that works, the processor's own graphics are no loss."""
    if gpus and not any(backend in built for backend in gpus[0].backends):
        backend = gpus[0].backends[0]
        command = reinstall_command([backend])
        return (f"This build cannot use {gpus[0].name}. Build llama.cpp again with {_NAMES[backend]}:\n  {command}",)
    if needs_rpc and "rpc" not in built:
        command = reinstall_command([backend for backend in sorted(built) if backend != "cpu"])
        return (f"This build cannot use workers. Build llama.cpp again with RPC:\n  {command}",)
    return ()


def reinstall_command(backends: Sequence[str]) -> str:
    """For the way Pannier was installed. Without its cache turned off, an installer would reuse the old build."""
    flags = " ".join(f"-DGGML_{backend.upper()}=ON" for backend in (*backends, "rpc"))
    package = importlib.metadata.distribution("llama-cpp-python")
    requirement = f"llama-cpp-python=={package.version}"
    project = Path(sys.prefix).parent
    if (package.read_text("INSTALLER") or "").strip() != "uv":
        words = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--force-reinstall",
            "--no-deps",
            "--no-cache-dir",
            requirement,
        ]
    elif (project / "uv.lock").is_file():
        words = ["uv", "sync", "--project", str(project), "--no-cache", "--reinstall-package", "llama-cpp-python"]
    else:
        words = [
            "uv",
            "pip",
            "install",
            "--python",
            sys.executable,
            "--reinstall",
            "--no-deps",
            "--no-cache",
            requirement,
        ]
    return f"CMAKE_ARGS={shlex.quote(flags)} {shlex.join(words)}"


def _gpus() -> list[Gpu]:
    """The most capable kind first."""
    cards = Counter(nvidia.names())
    vendors = linux.gpu_vendors()
    named = " and ".join(f"the {name}" if count == 1 else f"{count} x {name}" for name, count in cards.items())
    candidates = [
        (bool(cards), Gpu(named, ("cuda", "vulkan"))),
        (sys.platform == "darwin" and platform.machine() == "arm64", Gpu("the Apple GPU", ("metal",))),
        (_AMD in vendors, Gpu("the AMD GPU", ("hip", "vulkan"))),
        (_INTEL in vendors, Gpu("the Intel GPU", ("vulkan", "sycl"))),
    ]
    return [gpu for present, gpu in candidates if present]
