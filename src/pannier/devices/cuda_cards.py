"""The child that lists the cards which CUDA would show a runner. The driver is asked, and no context is made.

Only the driver knows what CUDA_VISIBLE_DEVICES means: its indexes follow CUDA's order, which is not NVML's, it accepts
prefixes of UUIDs and MIG instances, and it ends the list at the first entry that is wrong.
"""

import ctypes
import sys
import uuid
from typing import Any

import msgspec

from pannier.planner.plan import Device

_NO_DEVICE = 100
_INTEGRATED, _MEMORY_CLOCK_KHZ, _BUS_BITS = 18, 36, 37


def visible_cards(driver: Any) -> list[Device]:
    """The cards with their total memory. An id is GPU-<uuid> even for a MIG instance, which only NVML can tell."""
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    _check(status)
    return [_card(driver, index) for index in range(_ask(driver.cuDeviceGetCount, ctypes.c_int()).value)]


def _card(driver: Any, index: int) -> Device:
    handle = _ask(driver.cuDeviceGet, ctypes.c_int(), index)
    identity = uuid.UUID(bytes=_ask(driver.cuDeviceGetUuid_v2, ctypes.create_string_buffer(16), handle).raw)
    total = _ask(driver.cuDeviceTotalMem_v2, ctypes.c_size_t(), handle).value

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)  # one that is not supported stays 0
        return value.value

    speed = 2 * attribute(_MEMORY_CLOCK_KHZ) * attribute(_BUS_BITS) // 8 // 10**6
    return Device(f"GPU-{identity}", f"CUDA{index}", 0, total, "gpu", speed, shares_host=bool(attribute(_INTEGRATED)))


def _ask(function: Any, result: Any, *arguments: object) -> Any:
    _check(function(ctypes.byref(result), *arguments))
    return result


def _check(status: int) -> None:
    if status:
        raise OSError(f"the CUDA driver answered with error {status}")


if __name__ == "__main__":
    cards = visible_cards(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    print(msgspec.json.encode(cards).decode())
