"""What a build does without each capability, against what it does with it."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability, Report
from pannier.engine.ipc.dry_runs import CARD_STAND_IN, WORKER_STAND_IN, AskSurvey, AskTraits, AskUsage
from pannier.engine.llama import cpp, graphs, loading, logged_sizes
from pannier.engine.llama.context import Context
from pannier.engine.llama.worker import Worker
from pannier.engine.programs import dry_run
from pannier.engine.programs.dry_run import Measurer
from pannier.errors import PannierError, RunnerError
from pannier.planner.plan import HOST, MIB, ContextShape, Files, Placement
from tests.support import tiny
from tests.support.logits import Direct

SHAPE = ContextShape(pool_tokens=4096, slots=4, batch_tokens=128, max_outputs=16)
CARD, WORKER = f"{CARD_STAND_IN}0", f"{WORKER_STAND_IN}1"
USERS = {
    Capability.GRAPH_HOOKS: (graphs, "hook"),
    Capability.MEMORY_BREAKDOWN: (cpp, "memory_breakdown"),
    Capability.STAND_INS: (dry_run, "_stand_in"),
    Capability.PROJECTOR_USAGE: (cpp, "projector_usage"),
}


@pytest.fixture
def lose(monkeypatch):
    """From then on, any use of the capability fails the test."""

    def lose(capability):
        monkeypatch.setattr(capabilities, "_current", Report("", "", {capability: ""}))
        if capability in USERS:
            monkeypatch.setattr(*USERS[capability], lambda *_: pytest.fail(f"used the {capability}"))

    return lose


def test_without_graph_hooks_batches_run_as_llama_cpp_built_them(tmp_path, lose):
    path, tokens = tiny.write("llama", tmp_path), list(range(32, 120))
    lose(Capability.GRAPH_HOOKS)

    with (
        closing(loading.load_model(Files(str(path)), Placement())) as model,
        closing(Context(model, SHAPE, 1, [], 64 * MIB)) as context,
        Direct(path) as direct,
    ):
        assert context.logits([(tokens, 0, 0, 1)])[0] == pytest.approx(direct.read(tokens), abs=1e-3)


@pytest.mark.parametrize("capability", [Capability.MEMORY_BREAKDOWN, Capability.STAND_INS])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_estimates_are_never_under_the_measurement_and_never_far_over(tmp_path, lose, architecture, capability):
    files = Files(str(tiny.write(architecture, tmp_path)))
    placements = [
        *(Placement(), Placement(((CARD, 5),)), Placement(((CARD, 2),))),
        *(Placement(((CARD, 2), (WORKER, 2))), Placement(((CARD, 5),), host_experts=3)),
    ]

    def answers():
        measurer = Measurer(files)
        return [measurer.answer(AskUsage(each, SHAPE)) for each in placements], measurer.answer(AskSurvey(SHAPE))

    measured, survey = answers()
    lose(capability)
    estimated, estimated_survey = answers()

    for real, estimate in zip(measured, estimated, strict=True):
        assert set(estimate) == set(real)
        for device_id in real:
            assert sum(real[device_id]) <= sum(estimate[device_id]) <= sum(real[device_id]) + 6 * MIB
            assert real[device_id][:2] == pytest.approx(estimate[device_id][:2], abs=MIB / 2)
    for real, estimate in zip(survey.layers, estimated_survey.layers, strict=True):
        assert (real.experts, real.cache) == pytest.approx((estimate.experts, estimate.cache), abs=MIB / 20)


def test_log_that_has_no_sizes_gives_no_estimate(tmp_path, lose, monkeypatch):
    lose(Capability.MEMORY_BREAKDOWN)
    monkeypatch.setattr(logged_sizes, "kept", lambda _: "")

    with pytest.raises(RunnerError, match="does not tell how much memory"):
        Measurer(Files(str(tiny.write("llama", tmp_path)))).answer(AskUsage(Placement(), SHAPE))


def test_without_the_breakdown_what_a_runner_holds_is_read_from_the_log(tmp_path, lose):
    with (
        closing(loading.load_model(Files(str(tiny.write("qwen35", tmp_path))), Placement())) as model,
        closing(Context(model, SHAPE, 1, [], 0)) as context,
    ):
        exact = loading.allocated(context.pointer)
        lose(Capability.MEMORY_BREAKDOWN)

        assert loading.allocated(context.pointer) == {HOST: pytest.approx(exact[HOST], abs=MIB / 20)}


def test_logged_buffers_go_to_their_devices():
    log = """
        load_tensors:   CPU_Mapped model buffer size =     1.00 MiB
        load_tensors:  MTL0_Mapped model buffer size =     2.00 MiB
        llama_kv_cache: RPC0[10.0.0.2:50052] KV buffer size =     3.00 MiB
        sched_reserve:  CUDA_Host compute buffer size =     4.00 MiB
        sched_reserve:      CUDA0 compute buffer size =     5.00 MiB
    """
    found = logged_sizes.buffers(log, {"MTL0": "MTL0", "RPC0[10.0.0.2:50052]": "10.0.0.2:50052", "CUDA0": "GPU-1"})

    assert [(device_id, [size // MIB for size in sizes]) for device_id, sizes in found] == [
        (HOST, [1, 0, 0]),
        ("MTL0", [2, 0, 0]),
        ("10.0.0.2:50052", [0, 3, 0]),
        (HOST, [0, 0, 4]),
        ("GPU-1", [0, 0, 5]),
    ]


@pytest.mark.parametrize("architecture", ["gemma3", "qwen2vl"])
def test_projector_that_is_loaded_to_be_measured_gives_the_same(tmp_path, lose, architecture):
    files = Files(str(tiny.write(architecture, tmp_path)), str(tiny.projector(architecture, tmp_path)))
    queried = Measurer(files).answer(AskTraits()).projector
    lose(Capability.PROJECTOR_USAGE)

    loaded = Measurer(files).answer(AskTraits()).projector

    assert replace(loaded, size=0, scratch={}) == replace(queried, size=0, lower_limits={}, scratch={})
    assert 0 <= loaded.size - queried.size < MIB / 20


def test_worker_that_cannot_be_limited_does_not_start(lose):
    lose(Capability.WORKER_LIMIT)

    with pytest.raises(PannierError, match="cannot hold a worker"):
        Worker(None, lambda: 1 << 30)
