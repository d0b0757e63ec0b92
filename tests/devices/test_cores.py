"""Thread counts, on made-up readings of each system."""

import struct

import pytest

from pannier.devices import cores, macos, windows
from pannier.devices.readings import Cores


@pytest.mark.parametrize(
    ("found", "quota", "threads"),
    [(Cores(8), None, 8), (Cores(8), 2.5, 2), (Cores(8), 0.5, 1), (Cores(8, 16), 64, 8), (Cores(0, 4), None, 4)],
)
def test_threads_follow_the_performance_cores_and_the_quota(found, quota, threads):
    assert cores.threads_for(found, quota) == threads


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([(b"Performance\0", 4), (b"Efficiency\0", 6)], Cores(4, 6)),
        ([(b"Super\0", 6), (b"Performance\0", 12)], Cores(18)),
        ([(b"", 8), (b"", 2)], Cores(8, 2)),
        ([], None),
    ],
)
def test_apple_levels_are_told_apart_by_name_or_else_by_order(levels, expected):
    values = {"hw.nperflevels": struct.pack("<I", len(levels))}
    for level, (name, count) in enumerate(levels):
        values |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": struct.pack("<I", count)}

    assert macos.cores(lambda name: values.get(name, b"")) == expected


def cpu_sets(*processors):
    """SYSTEM_CPU_SET_INFORMATION for each (group, processor, core, efficiency class)."""
    return b"".join(
        struct.pack("<IIIHBBBBBBIQ", 32, 0, 256 + number, group, processor, core, 9, 9, rank, 0, 0, 0)
        for number, (group, processor, core, rank) in enumerate(processors)
    )


HYBRID = cpu_sets(*[(0, n, n // 2 * 2, 1) for n in range(4)], *[(0, n, n, 0) for n in range(4, 12)])


def test_windows_has_efficiency_cores_only_on_intel():
    assert windows.cores_of(HYBRID, range(12), intel=True) == Cores(2, 8)
    assert windows.cores_of(HYBRID, range(12), intel=False) == Cores(10)


def test_windows_affinity_counts_unless_there_are_several_groups():
    assert windows.cores_of(HYBRID, [4, 5], intel=True) == Cores(0, 2)
    assert windows.cores_of(cpu_sets((0, 0, 0, 0), (0, 1, 1, 0), (1, 0, 0, 0)), [0], intel=True) == Cores(3)
    assert windows.cores_of(b"", [0], intel=True) is None
