"""Single stories, on the simulated clock."""

import pytest

from pannier.errors import BusyError, DoesNotFitError, RunnerError
from pannier.fleet.policy import events
from pannier.fleet.policy.watchdog import Watchdog
from pannier.planner.plan import HOST, MIB, LoadOptions
from tests.support.fleet_world import CARD, WORKER, World

LARGE = {"a": (2000 * MIB,), "b": (2000 * MIB,)}
SMALL = {"small": (200 * MIB,), "embedder": (100 * MIB, True)}


def world(host=8000, card=0, worker=0, **limits):
    sizes = {CARD: card, WORKER: worker, HOST: host}
    return World({name: size * MIB for name, size in sizes.items() if size}, LARGE | SMALL, **limits)


def outcomes(world):
    world.run(until=20_000)
    return [request.outcome for request in world.requests]


def test_models_that_take_turns_prefill_each_token_once():
    turns = world(card=3600, max_loaded=1)
    requests = [turns.ask(0, key, prompt=4000) for key in "ab"]

    assert outcomes(turns) == ["done", "done"]
    assert len(turns.loads) > 3
    assert [request.prefilled for request in requests] == [4000, 4000]


def test_models_whose_progress_cannot_be_saved_get_longer_turns_until_they_finish():
    turns = world(card=3600, max_loaded=1, snapshot_bytes=0)
    requests = [turns.ask(0, key, prompt=4000) for key in "ab"]

    assert outcomes(turns) == ["done", "done"]
    assert all(4000 < request.prefilled <= 3 * 4000 for request in requests)


def test_requests_that_alternate_options_and_unloads_take_a_load_for_each_option():
    busy = world()
    for number in range(30):
        busy.ask(number / 100, "small", options=LoadOptions(batch_tokens=2 + number % 2))
        busy.at(number / 100, busy.tell, events.UnloadAsked("small"))

    assert outcomes(busy) == ["done"] * 30
    assert len(busy.loads) == 2


def test_options_that_cannot_fit_fail_only_the_request_that_named_them():
    shared = world()
    shared.ask(0, "small", options=LoadOptions(batch_tokens=10**6))
    shared.ask(0, "small")

    greedy, innocent = outcomes(shared)
    assert isinstance(greedy, DoesNotFitError) and innocent == "done"


def test_growing_answer_waits_for_a_busy_model_and_then_has_its_memory():
    tight = world(host=3000)
    growing, other = tight.ask(0, "a", prompt=1500, answer=1600), tight.ask(0, "small", answer=2400)

    assert outcomes(tight) == ["done", "done"]
    assert "Evicting small, once its requests have finished, to make room for a." in tight.log
    assert other.ended_at < growing.ended_at


@pytest.mark.parametrize(("for_s", "finishes"), [(10, True), (1000, False)])
def test_growing_answer_waits_a_while_for_another_program_and_then_gets_the_numbers(for_s, finishes):
    squeezed = world(host=3000)
    request = squeezed.ask(0, "a", answer=800)
    while request.length <= 512:
        squeezed.run(until=squeezed.next_time)
    squeezed.squeeze(HOST, 1)
    squeezed.at(squeezed.now + for_s, squeezed.squeeze, HOST, 0)

    [outcome] = outcomes(squeezed)
    assert outcome == "done" if finishes else "have 530 tokens, but there is memory for 512" in str(outcome)


def test_small_model_passes_a_large_one_that_waits_for_room_and_takes_nothing_from_it():
    line = world(host=3400)
    busy = line.ask(0, "a", prompt=1, answer=500)
    large, small = line.ask(20, "b"), line.ask(25, "small")

    assert outcomes(line) == ["done"] * 3
    assert small.ended_at < busy.ended_at < large.ended_at
    assert line.loads == ["a", "small", "b"]


def test_small_model_waits_its_turn_for_memory_that_a_large_one_counts_on():
    line = world(host=2500)
    line.ask(0, "small", prompt=1, answer=500)
    line.ask(20, "b")
    line.ask(25, "embedder")

    assert outcomes(line) == ["done"] * 3
    assert line.loads == ["small", "b", "embedder"]


@pytest.mark.parametrize(
    ("key", "answer", "evicts"), [("embedder", 80, False), ("small", 500, False), ("small", 80, True)]
)
def test_small_model_runs_on_the_host_rather_than_evict_a_busy_one_and_an_embedder_even_an_idle_one(
    key, answer, evicts
):
    one = world(worker=2500)
    one.ask(0, "a", prompt=1, answer=answer)
    one.ask(40, key)
    one.run(until=60)

    assert one.processes[key].plan.placement.device_ids == ((WORKER,) if evicts else ())
    assert ("a" not in one.processes) == evicts


@pytest.mark.parametrize("tokens_per_crash", [0, 1])
def test_request_that_crashes_the_runner_fails_alone(tokens_per_crash):
    fragile = world()
    for poison in None, tokens_per_crash, None:
        fragile.ask(0, "small", prompt=250, answer=160, poison=poison)

    first, poisoned, last = outcomes(fragile)
    assert first == last == "done"
    assert isinstance(poisoned, RunnerError) and "alone" in str(poisoned)
    assert len(fragile.loads) <= 6


def test_long_answer_outlives_any_number_of_crashes_if_it_makes_progress_between_them():
    unlucky = world()
    request = unlucky.ask(0, "small", prompt=1, answer=800)
    for _ in range(8):
        before = request.generated
        while request.generated == before:
            unlucky.run(until=unlucky.next_time)
        unlucky.kill("small")

    assert outcomes(unlucky) == ["done"] and unlucky.faults == 8


def test_full_queue_refuses_the_client_that_filled_it_and_takes_another_up_to_twice_the_limit():
    full = world(max_queue=4)
    for client in "aaaaa" + "bcdef":
        full.ask(0, "small", client=client)

    assert [isinstance(outcome, BusyError) for outcome in outcomes(full)] == [*[False] * 4, True] * 2


def test_watchdog_allows_ten_times_the_slowest_step_and_more_for_a_step_that_was_announced():
    def patience(step_ticks, slow_next):
        watchdog = Watchdog()
        for _ in range(step_ticks):
            watchdog.tick(1, 30)
        watchdog.progressed(slow_next=slow_next)
        return next(ticks for ticks in range(1000) if watchdog.tick(1, 30))

    assert [patience(0, False), patience(5, False), patience(0, True)] == [30, 50, 300]
