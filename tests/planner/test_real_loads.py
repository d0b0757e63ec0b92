"""Plans held against what llama.cpp then allocates, on workers that enforce their capacity."""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pannier.errors import RunnerError
from pannier.fleet import costs
from pannier.fleet.placing import Placer
from pannier.planner.plan import HOST, MIB, Files, LoadOptions
from pannier.settings import Settings
from tests.planner.made_up import host
from tests.support import projectors, tiny
from tests.support.workers import Worker

# Every layer's weights, and every full layer's cache, are well above the tolerance.
SIZE = {"layers": 6, "width": 256, "feed_forward": 512}
SPREAD = LoadOptions(spread=True, pool_tokens=8192)


@pytest.fixture(scope="module")
def placer(tmp_path_factory):
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(memory)) for memory in ("128MiB", "100MiB", "80MiB")]
        yield Placer(Settings(cache_dir=tmp_path_factory.mktemp("cache"), workers=[each.address for each in workers]))


def really_load(files, *plans):
    script, loads = Path(__file__).with_name("really_load.py"), msgspec.json.encode([(files, plan) for plan in plans])
    done = subprocess.run([sys.executable, script], input=loads, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return json.loads(done.stdout)


def assert_as_planned(files, *plans):
    for plan, real in zip(plans, really_load(files, *plans), strict=True):
        assert plan.fits
        for share in plan.shares:
            planned = (share.weights, share.cache, share.compute)
            allocated = real["allocated"].get(share.id, (0, 0, 0))
            assert sum(abs(one - other) for one, other in zip(planned, allocated, strict=True)) < MIB
            if share.id != HOST:
                assert real["given"][share.id] == pytest.approx(share.total, abs=MIB)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_plan_is_within_a_mebibyte_of_a_real_load_on_up_to_three_unequal_devices(placer, tmp_path, architecture):
    files = Files(str(tiny.write(architecture, tmp_path, **SIZE)))
    workers = [device for device in placer.probe() if device.kind == "worker"]

    plans = [placer.plan(files, [*workers[:count], host()], SPREAD, 0) for count in range(4)]

    assert [len(plan.placement.layers) for plan in plans] == [0, 1, 2, 3]
    assert_as_planned(files, *plans)


def test_experts_and_layers_left_on_the_host_are_as_planned(placer, tmp_path):
    files = Files(str(tiny.write("qwen3moe", tmp_path, **SIZE)))
    worker = next(device for device in placer.probe() if device.kind == "worker")

    some, most = (placer.plan(files, [replace(worker, free_bytes=mib * MIB), host()], SPREAD, 0) for mib in (56, 20))

    assert 0 < some.placement.host_experts < 6 and some.host_share.layers == 0
    assert most.shares[0].layers > 1 and most.host_share.layers > 0
    assert_as_planned(files, some, most)


@pytest.mark.parametrize(
    ("architecture", "projector", "image_tokens", "spare_mib"),
    [
        ("gemma3", partial(tiny.projector, "gemma3", image_size=896), (0, 0), 1),
        ("qwen2vl", partial(tiny.projector, "qwen2vl", layers=1, most_tokens=2304), (1024, 2304), 1),
        ("llama", projectors.pixtral, (0, 1024), 1),
        ("llama", projectors.gemma4, (0, 1120), 5),  # scaled up from the largest square
        ("llama", projectors.whisper, (0, 0), 25),  # the spectrogram stays on the host
    ],
    ids=["gemma3", "qwen2vl", "pixtral", "gemma4", "whisper"],
)
def test_plan_covers_the_models_largest_image_and_audio(
    placer, tmp_path, architecture, projector, image_tokens, spare_mib
):
    files = Files(str(tiny.write(architecture, tmp_path)), str(projector(tmp_path)))
    worker = next(device for device in placer.probe() if device.kind == "worker")

    plan = placer.plan(files, [worker, host()], SPREAD, 0)

    (real,), share = really_load(files, plan), plan.shares[0]
    assert (plan.placement.image_min_tokens, plan.placement.image_max_tokens) == image_tokens
    assert share.projector > 4 * MIB
    assert -MIB < share.total - real["given"][share.id] < spare_mib * MIB


def test_allocation_beyond_what_a_worker_has_fails_and_names_it(tmp_path):
    files = Files(str(tiny.write("llama", tmp_path, **SIZE)))
    with Worker("20MiB") as small, Worker("200MiB", really="4MiB") as boastful:
        placer = Placer(Settings(cache_dir=tmp_path, workers=(small.address, boastful.address)))
        workers = [replace(device, free_bytes=200 * MIB) for device in placer.probe() if device.kind == "worker"]
        plans = [placer.plan(files, [worker, host()], SPREAD, 0) for worker in workers]

        assert really_load(files, *plans) == [{"failed": small.address}, {"failed": boastful.address}]
        assert placer.culprit("Remote RPC server crashed", plans[0]) is None
        small.process.kill()
        small.process.wait()
        assert placer.culprit("Remote RPC server crashed", plans[0]) == small.address
        assert really_load(files, plans[0]) == [{"failed": small.address}]


def test_remembered_plan_and_its_growth_start_no_child_until_the_file_or_the_notes_change(tmp_path, monkeypatch):
    path = tiny.write("llama", tmp_path)
    files, settings = Files(str(path)), Settings(cache_dir=tmp_path / "cache")
    first = Placer(settings).plan(files, [host(8)], LoadOptions(), 0)
    monkeypatch.setattr(costs, "DryRunner", lambda *_: 1 / 0)

    again = Placer(settings).plan(files, [host(7)], LoadOptions(), 0)

    assert (again.shape, again.shares[0].total) == (first.shape, first.shares[0].total)
    assert Placer(settings).grown(files, again, [host(7)], 16384).shares[0].cache == 32 * first.shares[0].cache
    (notes,) = (settings.cache_dir / "plans").iterdir()
    intact = notes.read_bytes()
    notes.write_bytes(intact.replace(b"%d" % first.shares[0].cache, b"1" * len(str(first.shares[0].cache))))
    with pytest.raises(ZeroDivisionError):
        Placer(settings).plan(files, [host(7)], LoadOptions(), 0)
    notes.write_bytes(intact)
    path.touch()
    with pytest.raises(ZeroDivisionError):
        Placer(settings).plan(files, [host(7)], LoadOptions(), 0)


def test_adapter_counts_as_weights_and_a_quantised_cache_is_smaller(tmp_path):
    placer, files = Placer(Settings(cache_dir=tmp_path)), Files(str(tiny.write("llama", tmp_path)))
    adapter = tiny.lora("llama", tmp_path)

    (plain,) = placer.plan(files, [host()], LoadOptions(), 2048).shares
    (other,) = placer.plan(
        replace(files, adapters=(str(adapter),)), [host()], LoadOptions(cache_type="q8_0"), 2048
    ).shares

    assert other.weights - plain.weights == adapter.stat().st_size
    assert 0.5 < other.cache / plain.cache < 0.6


def test_file_that_llama_cpp_refuses_gives_its_reason_and_no_path(tmp_path):
    path = tiny.write("llama", tmp_path)
    path.write_bytes(path.read_bytes().replace(b"blk.2.attn_k", b"blk.2.attn_x"))

    with pytest.raises(RunnerError, match=r"blk\.2\.attn_k") as refusal:
        Placer(Settings(cache_dir=tmp_path)).plan(Files(str(path)), [host()], LoadOptions(), 0)

    assert str(tmp_path) not in str(refusal.value)
