"""The fleet with real runners and no HTTP, for what a client cannot see."""

import asyncio
from contextlib import ExitStack, aclosing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pannier.engine.ipc.work import Job, Prompt, Sampling
from pannier.errors import RunnerError
from pannier.fleet import channels, placing, snapshots
from pannier.fleet.fleet import Fleet
from pannier.planner.plan import Files, LoadOptions
from pannier.settings import Settings
from pannier.store.holding import Held
from tests.support import tiny

JOB = Job(Prompt(list(b"Once upon a time")), Sampling(7), 1024, 300)


@pytest.fixture
def with_fleet(tmp_path):
    store = SimpleNamespace(hold=lambda model: Held(Files(model.weights_key, identity=model.weights_key), ExitStack()))

    def run(scenario, **settings):
        async def main():
            fleet = Fleet(Settings(cache_dir=tmp_path, **settings), store)
            try:
                return await scenario(fleet)
            finally:
                await fleet.close()

        return asyncio.run(main())

    return run


def model(folder, arch="llama", **overrides):
    return SimpleNamespace(name=arch, read_ahead=dict, weights_key=str(tiny.write(arch, folder, **overrides)))


def test_answer_that_nobody_reads_is_set_aside_and_goes_on_when_they_do(with_fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "MAX_UNREAD", 20)

    async def scenario(fleet):
        async with (
            fleet.open(model(tmp_path), LoadOptions(), None) as session,
            aclosing(session.generate(JOB)) as outputs,
        ):
            first = await anext(outputs)
            [channel] = session.connection.channels.values()
            async for _ in session.generate(JOB):
                pass
            return len(channel.results), [first] + [output async for output in outputs]

    held, outputs = with_fleet(scenario, threads=1)

    assert held == 20
    assert sum(len(output.tokens) for output in outputs) == 300 and outputs[-1].ending == "length"


def test_models_that_are_busy_at_once_divide_the_cores(with_fleet, tmp_path):
    async def scenario(fleet):
        def sharing():
            return [runner.sharing for _, runner in fleet._state.runners]

        async with fleet.open(model(tmp_path), LoadOptions(), None) as first:
            async with fleet.open(model(tmp_path, seed=1), LoadOptions(), None):
                together = sharing()
                assert [output async for output in first.generate(JOB)][-1].ending
            return together, sharing()[0]

    assert with_fleet(scenario) == ([2, 2], 1)


@pytest.mark.parametrize(
    "limits",
    [
        {"snapshot_memory_bytes": 400_000},
        {"snapshot_memory_bytes": 0},
        {"snapshot_memory_bytes": 0, "snapshot_disk_bytes": 400_000},
    ],
    ids=["in memory", "off", "on disk"],
)
def test_runner_lists_no_snapshot_that_another_model_has_pushed_out(with_fleet, tmp_path, monkeypatch, limits):
    found, locate = [], snapshots.Snapshots.locate

    async def watched(*arguments):
        found.append(await locate(*arguments))
        return found[-1]

    monkeypatch.setattr(snapshots.Snapshots, "locate", watched)

    async def scenario(fleet):
        cached = []
        for seed, letters in (0, b"aba"), (1, b"cdefghijkl"), (0, b"b"):
            async with fleet.open(model(tmp_path, seed=seed), LoadOptions(), None) as session:
                for letter in letters:
                    job = replace(JOB, prompt=Prompt([letter] * 100), max_tokens=1)
                    cached += [output.cached_tokens async for output in session.generate(job)]
        return cached[2], cached[-1]

    while_kept, afterwards = with_fleet(scenario, num_parallel=1, threads=1, **limits)

    assert (while_kept, afterwards) == (99 if any(limits.values()) else 0, 0)
    assert None not in found


@pytest.mark.parametrize("method", ["find", "needs_rehearsal"])
def test_bug_in_a_task_ends_the_wait_for_it_and_the_next_request_is_served(with_fleet, tmp_path, monkeypatch, method):
    async def scenario(fleet):
        with monkeypatch.context() as patch, pytest.raises(RunnerError, match=r"internal error \(ZeroDivisionError"):
            patch.setattr(placing.Placer, method, lambda *_: 1 / 0)
            async with fleet.open(model(tmp_path), LoadOptions(), None):
                pass
        async with fleet.open(model(tmp_path), LoadOptions(), None) as session:
            return (await session.tokenize(["abc"], add_special=False)).tokens

    assert with_fleet(scenario) == list(b"abc")


@pytest.mark.parametrize("arch", ["llama", "gemma3", "qwen35"])
def test_speculation_changes_nothing_that_is_drawn_even_under_a_grammar(with_fleet, tmp_path, arch):
    job = replace(JOB, grammar='start: ("The same long words, and then one of ten digits: " /[0-9]/)+ "."')
    job = replace(job, sampling=replace(job.sampling, logit_bias={ord("."): -100}))

    async def scenario(fleet):
        async with fleet.open(model(tmp_path, arch), LoadOptions(), None) as session:
            outputs = [output async for output in session.generate(job)]
        return b"".join(t.piece for output in outputs for t in output.tokens), sum(o.accepted_tokens for o in outputs)

    (guessed, accepted), (plain, none) = (with_fleet(scenario, speculation=on, threads=1) for on in (True, False))

    assert guessed == plain and len(plain) == 300
    assert accepted > none == 0
