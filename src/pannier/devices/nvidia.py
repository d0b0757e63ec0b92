"""NVIDIA cards through NVML, which needs no CUDA context and so answers even for a card that is full."""

import functools
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from pannier.planner.plan import Device


@functools.cache
def _library() -> Any:
    import pynvml  # most machines never need it

    return pynvml


@functools.cache
def _nvml() -> Any:
    """Raises NVMLError without a driver. Only success is remembered, so the next probe tries again."""
    _library().nvmlInit()
    return _library()


def identified(card: Device) -> Device:
    """The card under the id by which CUDA_VISIBLE_DEVICES selects it, which for a MIG instance begins with MIG."""
    instance = card.id.replace("GPU-", "MIG-")
    with suppress(_library().NVMLError):
        if _nvml().nvmlDeviceGetUUID(_nvml().nvmlDeviceGetHandleByUUID(instance)) == instance:
            return replace(card, id=instance)
    return card


def probe(card: Device, host: Device) -> Device:
    """The card with the memory that is free now. One that does not answer has none, whatever it had before."""
    if card.shares_host:  # NVML has no figures for these
        return replace(card, free_bytes=min(host.free_bytes, card.total_bytes))
    try:
        return replace(card, free_bytes=_free(card.id))
    except _library().NVMLError as error:
        return replace(card, free_bytes=0, problem=f"NVML cannot read its memory ({error})")


def free_bytes(card_id: str) -> int | None:
    with suppress(_library().NVMLError):
        return _free(card_id)
    return None


def held_by(card_id: str, pid: int) -> int | None:
    """What a process holds of a card. None where NVML does not say, or knows it by another number, as in containers."""
    with suppress(_library().NVMLError):
        processes = _nvml().nvmlDeviceGetComputeRunningProcesses(_nvml().nvmlDeviceGetHandleByUUID(card_id))
        return next((process.usedGpuMemory for process in processes if process.pid == pid), None)
    return None


def names() -> list[str]:
    """The model of each card in the machine, visible or not."""
    with suppress(_library().NVMLError):
        handles = map(_nvml().nvmlDeviceGetHandleByIndex, range(_nvml().nvmlDeviceGetCount()))
        return [_nvml().nvmlDeviceGetName(handle) for handle in handles]
    return []


def _free(card_id: str) -> int:
    return int(_nvml().nvmlDeviceGetMemoryInfo(_nvml().nvmlDeviceGetHandleByUUID(card_id)).free)
