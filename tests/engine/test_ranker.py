"""Candidates from the device: the same tokens as from whole rows, on the CPU's backend and on a real worker."""

import pytest
from msgspec.structs import replace

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability, Report
from pannier.engine.llama import ranker
from pannier.planner.plan import Placement
from tests.support import tiny
from tests.support.drafted import SHAPE, Loop
from tests.support.workers import Worker

VOCABULARY = 3000


def mixed_batch(loop):
    """Three answers that a shortlist serves, and one that needs whole rows."""
    loop.ask("Once upon a time", 30)
    loop.ask("ab " * 60, 20, sampling={"temperature": 0})
    loop.ask("Again", 30, sampling={"presence_penalty": 1.5})
    loop.ask("More", 10, top_logprobs=2)
    for _ in range(5):
        loop.generator.step()
    loop.generator.resize(replace(SHAPE, pool_tokens=4096), 0)
    return loop.finish(), [token.logprob for output in loop.outputs[3] for token in output.tokens]


@pytest.mark.parametrize("arch", ["llama", "qwen35"])
def test_tokens_are_those_that_the_host_draws(arch, tmp_path, monkeypatch):
    path, results, fetched, fetch = tiny.write(arch, tmp_path, vocabulary=VOCABULARY), [], [], ranker._fetch
    monkeypatch.setattr(ranker, "_fetch", lambda *arguments: fetched.append(1) or fetch(*arguments))
    for device_sampling in None, True:
        assert not fetched  # it does not pay on the CPU
        with Loop(path, device_sampling=device_sampling) as loop:
            results.append(mixed_batch(loop))

    assert len(fetched) > 30 and results[0] == results[1]


def test_build_that_failed_its_check_samples_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(capabilities, "_current", Report("", "", {Capability.DEVICE_SAMPLING: ""}))
    monkeypatch.setattr(ranker, "_fetch", lambda *_: pytest.fail("asked the device"))
    with Loop(tiny.write("llama", tmp_path), device_sampling=True) as loop:
        loop.ask("Hello", 4)

        assert len(loop.finish()[0]) == 4


def test_only_the_rows_that_are_needed_whole_leave_a_worker(tmp_path, monkeypatch):
    path, results, sizes, fetch = tiny.write("llama", tmp_path, vocabulary=VOCABULARY), [], [], ranker._fetch
    monkeypatch.setattr(
        ranker, "_fetch", lambda tensor, into, *rest: sizes.append(into.size) or fetch(tensor, into, *rest)
    )
    with Worker("256MiB") as worker:
        for device_sampling in False, None:
            with Loop(path, placement=Placement(((worker.address, 5),)), device_sampling=device_sampling) as loop:
                results.append(mixed_batch(loop))
                copied = loop.context.output_rows().any()
            assert copied == (device_sampling is False)

    assert results[0] == results[1]
    assert sizes.count(VOCABULARY) == 10
