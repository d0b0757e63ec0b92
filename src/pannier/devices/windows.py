"""What only Windows can tell: its kinds of core, its GPUs, and the memory that is set aside for them."""

import ctypes
import platform
import re
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import psutil

from pannier.devices.readings import Cores

# The start of SYSTEM_CPU_SET_INFORMATION: size, group, processor in the group, core in the group, efficiency class.
_CPU_SET = struct.Struct("<I8xHBB2xB")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def cores_of(cpu_sets: bytes, affinity: Collection[int], *, intel: bool) -> Cores | None:
    """Only Intel's lower classes are efficiency cores. AMD's compact cores are full ones at a lower clock."""
    processors = list(_records(cpu_sets))
    best = max((rank for *_, rank in processors), default=0)
    several_groups = any(group for group, *_ in processors)  # an affinity names the processors of one group only
    is_fast = {
        (group, core): rank == best or not intel
        for group, processor, core, rank in processors
        if several_groups or processor in affinity
    }
    fast = sum(is_fast.values())
    return Cores(fast, len(is_fast) - fast) if is_fast else None


def _records(cpu_sets: bytes) -> Iterator[list[int]]:
    start = 0
    while start < len(cpu_sets):
        size, *fields = _CPU_SET.unpack_from(cpu_sets, start)
        yield fields
        start += max(size, _CPU_SET.size)


if sys.platform == "win32":
    import winreg

    def cores() -> Cores | None:
        ask, size = ctypes.windll.kernel32.GetSystemCpuSetInformation, ctypes.c_ulong()
        ask(None, 0, ctypes.byref(size), None, 0)
        cpu_sets = ctypes.create_string_buffer(size.value)
        if not ask(cpu_sets, size, ctypes.byref(size), None, 0):
            return None
        return cores_of(cpu_sets.raw, psutil.Process().cpu_affinity(), intel="GenuineIntel" in platform.processor())

    def dedicated_bytes(description: str) -> int:
        """The video memory of the adapter of this name, or 0 if its driver does not say."""
        for name, size in _adapters("DriverDesc", "HardwareInformation.qwMemorySize"):
            if name == description:
                return int.from_bytes(size, "little") if isinstance(size, bytes) else int(size)
        return 0

    def gpu_vendors() -> set[int]:
        """The PCI vendors of the display adapters that have a driver."""
        device_ids = " ".join(device_id for (device_id,) in _adapters("MatchingDeviceId"))
        return {int(vendor, 16) for vendor in re.findall(r"ven_([0-9a-f]{4})", device_ids.lower())}

    def _adapters(*names: str) -> list[list[Any]]:
        """These values, of each display adapter that has them all."""
        found = []
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    found.append([winreg.QueryValueEx(adapter, name)[0] for name in names])
        return found
