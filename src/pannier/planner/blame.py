"""Reading a failure out of llama.cpp's log: on which device, and why."""

import re

from pannier.planner.plan import HOST, Placement, worker_id

_BUFFER = re.compile(r"(?:failed|unable) to allocate (\S+) buffer(?: of size \d+)?$", re.MULTILINE)
_WORKER = re.compile(r"endpoint: (\S+), device: (\d+), size: .* -> failed")
_CARD = re.compile(r"(CUDA|ROCm) error: .*\n\s*current device: (\d+)")
_CUDA_MALLOC = re.compile(r"on device (\d+): cudaMalloc failed")
_DEVICE_LOST = re.compile(r"device lost on (Vulkan\d+)")
# These name no device, so the first of that backend is charged. By the start of the devices' names:
_UNNAMED = {
    "Vulkan": re.compile(r"ErrorOutOfDeviceMemory|ErrorDeviceLost|ggml_vulkan: Device memory allocation"),
    "MTL": re.compile(r"command buffer \d+ failed with status|error: failed to allocate buffer, size"),
}
_HOST = re.compile(r"std::bad_alloc|MemoryError|insufficient memory|failed to allocate output buffer|mmap failed")


def culprit(log: str, placement: Placement) -> str | None:
    """The device of the placement that the log shows to have failed, or None if it names none."""
    names = {f"CUDA{index}": card for index, card in enumerate(placement.cuda_ids)}
    failed_backends = tuple(start for start, complaint in _UNNAMED.items() if complaint.search(log))
    suspects = [
        *(worker_id(address, int(index)) for address, index in _WORKER.findall(log)),
        *(backend + index for backend, index in _CARD.findall(log)),
        *(f"CUDA{index}" for index in _CUDA_MALLOC.findall(log)),
        *(HOST if name.startswith("CPU") or name.endswith("_Host") else name for name in _BUFFER.findall(log)),
        *_DEVICE_LOST.findall(log),
        *(device_id for device_id in placement.device_ids if device_id.startswith(failed_backends)),
        *([HOST] if _HOST.search(log) else []),
    ]
    ids = (names.get(name, name) for name in suspects)
    return next((device_id for device_id in ids if device_id in (*placement.device_ids, HOST)), None)


def cause(log: str) -> str:
    """The log's most telling line, without function names or paths of this machine."""
    lines = [re.sub(r"^(/\S+:\d+|\w+): ", "", line.strip()) for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"error|invalid|failed|not divid", line)] or lines[-1:]
    return re.sub(r"(?<![\w.])/[^']*", "its file", telling[0])[:300] if telling else "it gave no reason"
