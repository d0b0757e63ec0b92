"""The child that lists the GPUs of every backend but CUDA: Metal, ROCm, Vulkan and the rest."""

import msgspec

from pannier.engine.llama import devices

if __name__ == "__main__":
    print(msgspec.json.encode([devices.properties(gpu) for gpu in devices.gpus()]).decode())
