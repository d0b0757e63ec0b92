"""What only macOS can tell: the memory that it would give up, its kinds of core, and what the GPU holds."""

import ctypes
import functools
import plistlib
import subprocess
from collections.abc import Callable

from pannier.devices.readings import Cores

Sysctl = Callable[[str], bytes]

_RECLAIMABLE_PAGES = ("vm.page_free_count", "vm.page_purgeable_count", "vm.page_pageable_external_count")
_LIST_GPUS = ("/usr/sbin/ioreg", "-a", "-r", "-d", "1", "-c", "IOAccelerator")
_DEADLINE_S = 5


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")


def _sysctl(name: str) -> bytes:
    """Empty for a name that this kernel lacks."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = _libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(value: bytes) -> int:
    return int.from_bytes(value, "little")


def available_bytes(sysctl: Sysctl = _sysctl) -> int | None:
    """Free, purgeable and file-backed pages. psutil leaves out recently read files, such as the last model."""
    values = [sysctl(name) for name in ("vm.pagesize", *_RECLAIMABLE_PAGES)]
    page_bytes, *pages = map(_number, values)
    return page_bytes * sum(pages) if all(values) else None


def cores(sysctl: Sysctl = _sysctl) -> Cores | None:
    """By the names of the levels: a chip may have "Super" and "Performance" cores, and no "Efficiency" ones."""
    performance = efficiency = 0
    for level in range(_number(sysctl("hw.nperflevels"))):
        count = _number(sysctl(f"hw.perflevel{level}.physicalcpu"))
        name = sysctl(f"hw.perflevel{level}.name")
        if name.startswith(b"Efficiency") or (level and not name):
            efficiency += count
        else:
            performance += count
    return Cores(performance, efficiency) if performance or efficiency else None


def gpu_used_bytes() -> int:
    """What all processes together have in use on the GPU, or 0 if the driver does not say."""
    try:
        listing = subprocess.run(_LIST_GPUS, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_S).stdout
    except OSError, subprocess.SubprocessError:
        return 0
    return used_by_listing(listing)


def used_by_listing(listing: bytes) -> int:
    try:
        gpus = plistlib.loads(listing)
    except Exception:  # plistlib lets the XML parser's errors through
        return 0
    return sum(int(gpu.get("PerformanceStatistics", {}).get("In use system memory", 0)) for gpu in gpus)
