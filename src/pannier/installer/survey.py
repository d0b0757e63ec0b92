"""Looks at this machine, for the choice of its engine."""

import os
import platform
import shutil
import sys

import pynvml

from pannier.devices import support
from pannier.installer.choice import Host, Version

_SYSTEMS = {"linux": "ubuntu", "darwin": "macos", "win32": "win"}
_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}
_COMPILERS = {"cuda": "nvcc", "rocm": "hipconfig", "vulkan": "glslc", "metal": "xcrun"}


def host() -> Host:
    machine = platform.machine().lower()
    library, version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    gpus, path = support.gpus(), toolkit_path()
    cuda_driver, cuda_cards = _cuda()
    return Host(
        system=_SYSTEMS.get(sys.platform, sys.platform),
        architecture=_ARCHITECTURES.get(machine, machine),
        glibc=tuple(map(int, version.split(".")[:2])) if library == "glibc" else (),
        gpu_backends=gpus[0].backends if gpus else (),
        toolkits=frozenset(backend for backend, program in _COMPILERS.items() if shutil.which(program, path=path)),
        cuda_driver=cuda_driver,
        cuda_cards=cuda_cards,
    )


def _cuda() -> tuple[Version, tuple[Version, ...]]:
    try:
        pynvml.nvmlInit()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)  # 12.8 is 12080
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return (major, minor), tuple(map(pynvml.nvmlDeviceGetCudaComputeCapability, handles))
    except pynvml.NVMLError:
        return (), ()


def toolkit_path() -> str:
    """PATH, and then the folders of the GPU toolkits, whose installers often leave PATH alone."""
    homes = [os.environ.get(name) for name in ("CUDA_PATH", "ROCM_PATH", "HIP_PATH", "VULKAN_SDK")]
    if sys.platform == "linux":
        homes += ["/usr/local/cuda", "/opt/rocm"]
    return os.pathsep.join([*os.get_exec_path(), *(f"{home}{os.sep}bin" for home in homes if home)])
