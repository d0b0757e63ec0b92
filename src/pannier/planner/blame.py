"""Which device a failure in llama.cpp's log belongs to."""

import re

from pannier.planner.plan import HOST, Placement, worker_id

_BUFFER = re.compile(r"(?:failed|unable) to allocate (\S+) buffer(?: of size \d+)?$", re.MULTILINE)
_WORKER = re.compile(r"endpoint: (\S+), device: (\d+), size: .* -> failed")
_CARD = re.compile(r"(CUDA|ROCm) error: .*\n\s*current device: (\d+)")
_CUDA_MALLOC = re.compile(r"on device (\d+): cudaMalloc failed")
_HOST = re.compile(r"std::bad_alloc|MemoryError|insufficient memory|failed to allocate output buffer|mmap failed")


def culprit(log: str, placement: Placement) -> str | None:
    """The device of the placement that the log shows to have failed, or None if it names none."""
    names = {f"CUDA{index}": card for index, card in enumerate(placement.cuda_ids)}
    suspects = [
        *(worker_id(address, int(index)) for address, index in _WORKER.findall(log)),
        *(backend + index for backend, index in _CARD.findall(log)),
        *(f"CUDA{index}" for index in _CUDA_MALLOC.findall(log)),
        *(HOST if name.startswith("CPU") or name.endswith("_Host") else name for name in _BUFFER.findall(log)),
        *([HOST] if _HOST.search(log) else []),
    ]
    ids = (names.get(name, name) for name in suspects)
    return next((device_id for device_id in ids if device_id in (*placement.device_ids, HOST)), None)
