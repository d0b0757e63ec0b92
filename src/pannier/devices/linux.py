"""What only Linux can tell: cgroups (v1 and v2), cores and GPUs. Elsewhere the files are missing: nothing is found."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pannier.devices.readings import Cores

ROOT = Path("/")
_UNLIMITED = 1 << 60  # version 1 writes "no limit" as a number near 2**63


def cores(root: Path = ROOT) -> Cores | None:
    """The physical cores that this process's affinity allows. A hybrid Intel processor lists its efficiency cores."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    folder, efficient = root / "sys/devices/system/cpu", _cpu_list(_read(root / "sys/devices/cpu_atom/cpus"))

    def count(cpus: set[int]) -> int:
        return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})

    allowed = os.sched_getaffinity(0)
    return Cores(count(allowed - efficient), count(allowed & efficient))


def cpu_quota(root: Path = ROOT) -> float | None:
    """How many cores' worth of time this process may use."""
    quotas = []
    for group in _groups("cpu", root):
        words = " ".join(_read(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory(root: Path = ROOT) -> tuple[int, int] | None:
    """Free bytes and the limit, by the tightest of this process's group and those above it."""
    found = [room for group in _groups("memory", root) if (room := _memory(group))]
    return (min(free for free, _ in found), min(limit for _, limit in found)) if found else None


def mapped_bytes(root: Path = ROOT, snapshot_bytes: int = 0) -> int:
    """Page cache that some process has mapped. The kernel calls it available, but a loaded model's weights are here.

    Shared memory is taken to be mapped, and is not available anyway. Snapshots are the exception: nobody maps them.
    """
    counts = _table(root / "proc/meminfo")
    return max(0, counts.get("Mapped:", 0) - max(0, counts.get("Shmem:", 0) - snapshot_bytes // 1024)) * 1024


def gpu_vendors(root: Path = ROOT) -> set[int]:
    """The PCI vendors of the devices that can render."""
    vendors = (_read(node / "device/vendor").strip() for node in root.glob("sys/class/drm/renderD*"))
    return {int(vendor, 16) for vendor in vendors if vendor}


def dedicated_bytes(pci_address: str, root: Path = ROOT) -> int:
    """The video memory of an AMD GPU, which for an integrated one the firmware has set aside. 0 for any other."""
    return int(_read(root / "sys/bus/pci/devices" / pci_address / "mem_info_vram_total") or 0)


def _cpu_list(text: str) -> set[int]:
    """The numbers in a list such as `0-3,8`."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _memory(group: Path) -> tuple[int, int] | None:
    texts = (_read(group / name).strip() for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
    limit = min((int(text) for text in texts if text.isdecimal()), default=_UNLIMITED)
    if limit >= _UNLIMITED:
        return None
    used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    stat = _table(group / "memory.stat")
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    mapped = stat.get("total_mapped_file", stat.get("file_mapped", 0))
    return max(0, limit - used + max(0, cached - mapped)), limit


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, as far as they are mounted."""
    paths = {}  # by controller; version 2 names none
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        paths.update(dict.fromkeys(names.split(","), PurePosixPath(path)))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        key = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options.split(",") else None
        if key is not None and key in paths:
            below = paths[key].relative_to(top) if paths[key].is_relative_to(top) else PurePosixPath()
            yield from (root / mount.lstrip("/") / folder for folder in (below, *below.parents))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
