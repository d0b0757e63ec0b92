"""The child that lists the GPUs of every backend but CUDA: Metal, ROCm, Vulkan and the rest."""

import platform
import sys

import msgspec

from pannier.engine.llama import ggml
from pannier.planner.plan import Device


def describe(gpu: int) -> Device:
    name = ggml.device_name(gpu).decode()
    free, total = ggml.memory(gpu)
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    shares_host = apple_silicon or ggml.device_type(gpu) == ggml.INTEGRATED_GPU
    return Device(name, name, free, total, shares_host=shares_host, problem="" if total else "it reports no memory")


if __name__ == "__main__":
    print(msgspec.json.encode([describe(gpu) for gpu in ggml.gpus()]).decode())
