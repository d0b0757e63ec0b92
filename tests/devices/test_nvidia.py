"""The NVIDIA path, with the driver and NVML played by objects. Dry runs are real, on stand-ins."""

from types import SimpleNamespace

import pynvml
import pytest

from pannier import llama_build
from pannier.devices import children, cuda_cards, nvidia
from pannier.devices.environment import runner_environment
from pannier.devices.readings import GpuReading
from pannier.fleet.placing import Placer
from pannier.planner import reserves
from pannier.planner.plan import HOST, MIB, Files, LoadOptions, Placement
from pannier.settings import Settings
from tests.support import tiny

TOTAL = 48 * 10**9
CARDS = [f"GPU-{str(n) * 8}-{str(n) * 4}-{str(n) * 4}-{str(n) * 4}-{str(n) * 12}" for n in range(3)]


def answering(answer):
    def function(result, *arguments):
        result._obj.value = answer(*arguments)
        return 0

    return function


DRIVER = SimpleNamespace(
    cuInit=lambda _: 0,
    cuDeviceGetCount=answering(lambda: 3),
    cuDeviceGet=answering(lambda index: index),
    cuDeviceGetUuid_v2=answering(lambda handle: bytes([0x11 * handle.value]) * 16),
    cuDeviceTotalMem_v2=answering(lambda _: TOTAL),
    cuDeviceGetAttribute=answering(lambda number, _: {18: 0, 36: 8_001_000, 37: 384}[number]),
)


class Nvml:
    def __init__(self):
        self.free = dict.fromkeys(CARDS, TOTAL)
        self.processes = []

    def nvmlDeviceGetHandleByUUID(self, name):
        if name not in self.free:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return name

    def nvmlDeviceGetUUID(self, handle):
        return handle

    def nvmlDeviceGetMemoryInfo(self, handle):
        if self.free[handle] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return SimpleNamespace(free=self.free[handle])

    def nvmlDeviceGetComputeRunningProcesses(self, _):
        return self.processes


@pytest.fixture
def nvml(monkeypatch):
    played = Nvml()
    monkeypatch.setattr(nvidia, "_nvml", lambda: played)
    monkeypatch.setattr(llama_build, "backends", lambda: frozenset({"cpu", "cuda"}))
    monkeypatch.setattr(children, "list_devices", lambda *_: cuda_cards.visible_cards(DRIVER))
    return played


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(str(tiny.write("llama", tmp_path_factory.mktemp("model"))))


def test_cards_are_known_by_uuid_and_an_instance_by_its_mig_name(nvml):
    instance = CARDS[2].replace("GPU-", "MIG-")
    nvml.free[instance] = 5

    found = [(each.id, each.name, each.free_bytes, each.speed) for each in Placer(Settings()).probe()[:-1]]

    assert found == [(CARDS[0], "CUDA0", TOTAL, 768), (CARDS[1], "CUDA1", TOTAL, 768), (instance, "CUDA2", 5, 768)]


def test_of_three_cards_the_one_whose_probe_fails_is_not_used(nvml, files, tmp_path):
    placer = Placer(Settings(cache_dir=tmp_path))
    assert placer.plan(files, placer.probe(), LoadOptions(), 0).placement.device_ids == (CARDS[0],)

    nvml.free[CARDS[0]] = None
    plan = placer.plan(files, placer.probe(), LoadOptions(spread=True), 0)

    assert plan.fits and set(plan.placement.device_ids) == set(CARDS[1:])
    assert plan.reasons[0].startswith("CUDA0 is not used: NVML cannot read its memory")


@pytest.mark.parametrize("in_a_container", [False, True])
def test_rehearsal_replaces_the_first_time_reserve_and_is_not_repeated(nvml, files, tmp_path, in_a_container):
    nvml.free = dict.fromkeys(CARDS, 1000 * MIB)
    settings = Settings(cache_dir=tmp_path, gpu_overhead_bytes=MIB)
    placer = Placer(settings)
    devices = placer.probe()
    first = placer.plan(files, devices, LoadOptions(), 0)
    share = first.shares[0]
    assert placer.needs_rehearsal(files, first) and share.reserve == reserves.FIRST_TIME_GPU_BYTES + MIB

    held = share.total - share.reserve + 300 * MIB
    nvml.free[share.id] -= held
    nvml.processes = [] if in_a_container else [SimpleNamespace(pid=42, usedGpuMemory=held)]
    placer.remember_rehearsal(files, first, 42)
    second = Placer(settings).plan(files, devices, LoadOptions(devices=(share.id,)), 0)

    assert second.shares[0].reserve == 301 * MIB + reserves.REHEARSAL_MARGIN_BYTES
    assert not Placer(settings).needs_rehearsal(files, second)


def test_runner_sees_only_the_cards_of_its_placement(nvml):
    placement = Placement((("far:1", 1), (CARDS[2], 3)), projector_device=CARDS[0])

    assert runner_environment(placement)["CUDA_VISIBLE_DEVICES"] == f"{CARDS[2]},{CARDS[0]}"
    assert runner_environment(Placement())["CUDA_VISIBLE_DEVICES"] == ""


def test_build_without_gpu_backends_starts_no_probe(monkeypatch):
    monkeypatch.setattr(llama_build, "backends", lambda: frozenset({"cpu", "rpc"}))
    monkeypatch.setattr(children, "list_devices", lambda *_: 1 / 0)

    assert [device.id for device in Placer(Settings()).probe()] == [HOST]


def test_probe_of_other_backends_answers_and_one_that_fails_gives_nothing():
    assert children.list_devices("pannier.engine.programs.probe", list[GpuReading]) is not None
    assert children.list_devices("pannier.absent", list[GpuReading]) is None
