"""Integrated GPUs and Apple's, on made-up readings."""

import plistlib
import struct

import pytest

from pannier import llama_build
from pannier.devices import children, gpus, macos
from pannier.devices.readings import GpuReading
from pannier.fleet.placing import Placer
from pannier.settings import Settings

GIB = 1 << 30


def integrated(description, name="Vulkan0", total=16, used=1):
    return GpuReading(name, description, (total - used) * GIB, total * GIB, integrated=True)


def test_ordinary_integrated_gpu_is_left_unused_unless_the_setting_asks_for_it(monkeypatch):
    monkeypatch.setattr(gpus.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(llama_build, "backends", lambda: frozenset({"cpu", "vulkan"}))
    monkeypatch.setattr(children, "list_devices", lambda *_: [integrated("Intel(R) Iris(R) Xe Graphics")])

    (unused,), (used,), hidden = (
        Placer(Settings.from_env({"OLLAMA_IGPU_ENABLE": text})).probe()[:-1] for text in ("", "1", "0")
    )

    assert unused.free_bytes == 0 and "OLLAMA_IGPU_ENABLE=1" in unused.problem
    assert (used.free_bytes, used.shares_host, used.problem) == (15 * GIB, True, "")
    assert hidden == []


def test_card_is_used_whatever_the_setting(monkeypatch):
    monkeypatch.setattr(gpus.platform, "machine", lambda: "x86_64")

    (card,) = gpus.devices([GpuReading("Vulkan0", "AMD Radeon RX 7800 XT", 15 * GIB, 16 * GIB)], False)

    assert (card.free_bytes, card.shares_host) == (15 * GIB, False)


@pytest.mark.parametrize(
    ("description", "dedicated", "used"),
    [
        ("AMD Radeon(TM) 8060S Graphics", 0, True),
        ("AMD Radeon Graphics (RADV GFX1151)", 0, True),
        ("NVIDIA GB10", 0, True),
        ("AMD Radeon 780M", 8, True),
        ("AMD Radeon 780M", 4, False),
    ],
)
def test_strong_integrated_gpu_is_used_unasked(description, dedicated, used):
    assert bool(gpus.integrated_gpu(integrated(description), dedicated * GIB, 32 * GIB, None).free_bytes) == used


@pytest.mark.parametrize(
    ("name", "reported", "dedicated", "host", "total", "shares_host"),
    [
        ("Vulkan0", 96 + 16, 96, 32, 96, False),
        ("Vulkan0", 1 + 63, 1, 127, 64, True),
        ("ROCm0", 64, 64, 64, 64, False),
        ("ROCm0", 48, 32, 96, 48, True),
        ("ROCm0", 110, 96, 32, 96, False),
    ],
)
def test_memory_that_is_set_aside_is_not_the_hosts(name, reported, dedicated, host, total, shares_host):
    gpu = integrated("AMD Radeon 8060S", name, reported, used=2)

    device = gpus.integrated_gpu(gpu, dedicated * GIB, host * GIB, None)

    assert (device.free_bytes, device.total_bytes, device.shares_host) == ((total - 2) * GIB, total * GIB, shares_host)


def test_apple_gpu_has_what_no_process_uses():
    statistics = {"In use system memory": 9 * GIB, "In use system memory (driver)": 0, "Alloc system memory": 11 * GIB}
    used = macos.used_by_listing(plistlib.dumps([{"PerformanceStatistics": statistics}, {"model": "another"}]))

    device = gpus.apple_gpu(GpuReading("MTL0", "Apple M3", 12 * GIB, 12 * GIB), used)

    assert (device.free_bytes, device.total_bytes, device.shares_host) == (3 * GIB, 12 * GIB, True)
    assert [macos.used_by_listing(listing) for listing in (b"", b"<?xml version")] == [0, 0]


def test_mac_gives_up_cached_files_and_purgeable_pages():
    counts = {"vm.page_free_count": 1, "vm.page_purgeable_count": 20, "vm.page_pageable_external_count": 300}
    values = {name: struct.pack("<I", count) for name, count in (counts | {"vm.pagesize": 16384}).items()}

    assert macos.available_bytes(lambda name: values.get(name, b"")) == 321 * 16384
    del values["vm.page_pageable_external_count"]
    assert macos.available_bytes(lambda name: values.get(name, b"")) is None


def test_worker_offers_the_integrated_gpus_that_a_server_would_use(monkeypatch):
    monkeypatch.setattr(gpus.platform, "machine", lambda: "x86_64")
    readings = [integrated("Intel(R) Iris(R) Xe Graphics"), integrated("Orin", "CUDA0")]

    unset, on, off = (gpus.usable_names(readings, setting) for setting in (None, True, False))

    assert (unset, on, off) == ({"CUDA0"}, {"CUDA0", "Vulkan0"}, set())
