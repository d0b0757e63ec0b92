"""The child that lists the GPUs of every backend but CUDA: Metal, ROCm, Vulkan and the rest."""

import platform
import sys

import msgspec

from pannier.engine.llama import devices
from pannier.planner.plan import Device


def describe(gpu: devices.Properties) -> Device:
    shares_host = gpu.integrated or (sys.platform == "darwin" and platform.machine() == "arm64")
    problem = "" if gpu.total_bytes else "it reports no memory"
    return Device(gpu.name, gpu.name, gpu.free_bytes, gpu.total_bytes, shares_host=shares_host, problem=problem)


if __name__ == "__main__":
    print(msgspec.json.encode([describe(devices.properties(gpu)) for gpu in devices.gpus()]).decode())
