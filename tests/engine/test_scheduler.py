import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.engine.schedule.cells import tile_cells
from tests.support.simulation import Simulation, next_token

DOCUMENT = list(range(100, 300))
MEMORIES = {"plain": {}, "recurrent": {"can_rewind": False}, "window": {"can_rewind": False, "window": 96}}
any_memory = pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)


def alone(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def good_guess(rng):
    def draft(request):
        guess = alone(request.tokens, rng.randrange(5))
        return [token if rng.random() < 0.7 else 9 for token in guess]

    return draft


@any_memory
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), slots=st.integers(1, 6), pool=st.sampled_from([128, 256, 512]), grows=st.booleans())
def test_pool_is_never_overdrawn_and_every_request_ends_with_its_own_answer(memory, seed, slots, pool, grows):
    rng = random.Random(seed)
    world = Simulation(pool, slots, rng.choice([8, 64]), grows=grows, snapshots_kept=rng.random() < 0.8, **memory)
    image = tile_cells(7, 0, 12, 4) + tile_cells(7, 1, 12, 12)
    stems, asked = [[], DOCUMENT[:70], DOCUMENT[:40] + image], {}
    for _ in range(25):
        stem = rng.choice(stems)
        prompt = stem + [rng.randrange(3) for _ in range(rng.choice([1, 5, 50]))]
        length, marks = rng.choice([1, 6, 40]), rng.choice([[], [len(stem)]])
        client = rng.choice("xxyz")
        asked[world.add(prompt, length, rng.choice("aab"), marks, client=client, yields=client == "z")] = prompt, length
        if len(prompt) < 150:
            stems += [prompt[:-1], prompt + alone(prompt, length)]
        for _ in range(rng.choice([0, 0, 3, 30])):
            world.step(good_guess(rng), rng.choice([16, 1000]))
        if rng.random() < 0.15 and world.open:
            leaving = rng.choice(sorted(world.open, key=lambda request: request.id))
            world.cancel(leaving)
            del asked[leaving]
        if rng.random() < 0.1:
            world.cache.save_one()
            world.step()
            world.cache.limit_checkpoints(rng.choice([0, 200]))
    world.finish(good_guess(rng))

    assert {request: world.answers[request] for request in asked} == {r: alone(*job) for r, job in asked.items()}


@any_memory
def test_requests_that_arrive_together_read_their_common_prefix_once(memory):
    world = Simulation(pool=1024, slots=8, **memory)
    requests = [world.add([*DOCUMENT, question, 1, 2], answer_length=1) for question in range(8)]
    world.finish()

    assert world.cells_read == len(DOCUMENT) + 8 * 3
    assert [request.cached_tokens for request in requests] == [0] + [len(DOCUMENT)] * 7


@any_memory
def test_next_turn_reads_only_what_is_new_even_if_the_answer_was_rewritten(memory):
    world = Simulation(**memory)
    world.add([*DOCUMENT, 7, 7], marks=[len(DOCUMENT)])
    world.finish()
    turn = world.add([*DOCUMENT, 8, 8, 8])
    world.finish()

    assert turn.cached_tokens == len(DOCUMENT)


@any_memory
def test_evicted_prefix_comes_back_from_its_snapshot(memory):
    world = Simulation(pool=256, slots=1, **memory)
    for prompt in DOCUMENT, DOCUMENT[::-1], DOCUMENT:
        request = world.add(prompt)
        world.finish()

    assert request.cached_tokens == len(DOCUMENT) - 1


@pytest.mark.parametrize(("grows", "cached"), [(True, 100), (False, 0)])
def test_snapshot_longer_than_the_pool_is_used_if_the_pool_can_grow(grows, cached):
    world = Simulation(slots=1, grows=grows)
    for prompt in DOCUMENT, [1]:
        world.add(prompt)
        world.finish()
    world.cache.pool_tokens = 128
    request = world.add([*DOCUMENT[:100], 1])
    world.finish()

    assert request.cached_tokens == cached


def test_owners_share_nothing():
    world = Simulation()
    requests = [world.add(DOCUMENT, owner=owner) for owner in "ab"]
    world.finish()

    assert [request.cached_tokens for request in requests] == [0, 0]


def test_newest_request_is_paused_when_the_pool_fills_and_resumes_later():
    world = Simulation(pool=256, grows=False)
    older, newer = world.add([1] * 20, 200), world.add([2] * 20, 200)
    world.step()
    while newer.sequence:
        world.step()

    assert older.sequence and 0 < len(world.answers[newer]) < 200
    world.finish()
    assert world.answers[newer] == alone([2] * 20, 200)
    assert world.cache.pool_tokens == 256


@pytest.mark.parametrize(("slots", "only_decodes"), [(2, False), (1, True)], ids=["a slot is free", "none is"])
def test_no_time_goes_to_drafts_just_before_a_new_prompt_is_read(slots, only_decodes):
    world = Simulation(slots=slots)
    world.add([1], 50)
    world.step()
    assert world.scheduler.only_decodes

    world.add([2] * 10)

    assert world.scheduler.only_decodes == only_decodes


def test_long_prompt_holds_up_neither_running_answers_nor_a_short_prompt():
    world = Simulation(pool=4096)
    running = world.add([1], 50)
    world.step()
    long, short = world.add(range(1000, 3000)), world.add([5] * 10)
    step = world.step(budget=32)

    assert {chunk.request: len(chunk.cells) for chunk in step.chunks} == {running: 1, short: 10, long: 22}


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "reading", "answering"])
def test_request_that_leaves_frees_its_slot_for_the_very_next_step(steps):
    world = Simulation(slots=1)
    leaving, following = world.add(DOCUMENT, 100), world.add([1, 2])
    for _ in range(steps):
        world.step()
    world.cancel(leaving)

    assert [chunk.request for chunk in world.step().chunks] == [following]


@any_memory
def test_shift_keeps_the_head_and_goes_on_past_the_context(memory):
    world = Simulation(pool=128, grows=False, **memory)
    request = world.add(DOCUMENT[:50], 300, context=64, shift_keep=4)
    world.finish(good_guess(random.Random(0)))

    assert len(world.answers[request]) == 300
    assert request.tokens[:4] == DOCUMENT[:4]
    assert len(request.tokens) <= 64


def test_other_clients_one_token_does_not_wait_for_a_crowd_of_requests():
    world = Simulation(slots=1)
    crowd = [world.add([1, number], 10, client="a") for number in range(36)]
    world.step()
    other = world.add([2], 1, client="b")
    while other in world.open:
        world.step()

    assert sum(request not in world.open for request in crowd) <= 2


def test_client_with_every_slot_gives_one_up_at_once_and_its_answer_goes_on_later():
    world = Simulation(pool=2048, slots=4)
    crowd = [world.add([1, number], 100, client="a") for number in range(4)]
    world.step()
    other = world.add([2], 1, client="b")
    world.step()

    assert other not in world.open
    world.finish()
    assert [world.answers[request] for request in crowd] == [alone([1, number], 100) for number in range(4)]


@any_memory
def test_batch_requests_pause_for_an_interactive_one_and_go_on_without_reading_again(memory):
    world = Simulation(pool=2048, slots=4, **memory)
    early = world.add([1] * 20, 30, client="nightly", yields=True)
    world.step()
    person, late = world.add([2] * 20, 5, client="ann"), world.add([3] * 20, 30, client="nightly", yields=True)
    while person in world.open:
        assert [chunk.request for chunk in world.step().chunks] == [person]
    world.finish()

    assert [world.answers[early], world.answers[late]] == [alone([1] * 20, 30), alone([3] * 20, 30)]
    assert world.cells_read == 3 * 20 + 29 + 4 + 29


def test_clients_get_equal_parts_of_the_prefill_however_many_prompts_each_has():
    world = Simulation(pool=8192, slots=8)
    for number in range(6):
        world.add([number] * 100, client="a")
    other = world.add([9] * 1000, client="b")

    assert {chunk.request: len(chunk.cells) for chunk in world.step().chunks}[other] == 32


def test_short_requests_pass_a_long_one_that_waits_for_room_but_not_for_ever():
    world = Simulation(pool=1024, slots=8, grows=False)
    first = world.add([1] * 300, 30)
    world.step()
    long, passed = world.add([2] * 900, 1), []
    for number in range(60):
        if long in world.open and len(world.open) < 4:
            passed.append(world.add([3, number], 5))
        world.step()
        if number == 15:
            assert first in world.open and passed[0] not in world.open

    assert long not in world.open


def test_prompt_is_compared_with_a_few_snapshots_however_many_there_are():
    rng, world = random.Random(0), Simulation(slots=1)
    prompts = [[*DOCUMENT[:20], *(rng.randrange(1000) for _ in range(30))] for _ in range(300)]
    for prompt in prompts:
        world.add(prompt, 1)
        world.finish()
    again = world.add([*prompts[7], 1], 1)
    world.finish()

    assert len(world.snapshots) > 290 and len(world.snapshots.nearest("", prompts[7])) <= 16
    assert again.cached_tokens == 50


def test_answer_without_shift_ends_at_the_context():
    world = Simulation()
    request = world.add(DOCUMENT[:50], 300, context=64)
    world.finish()

    assert len(world.answers[request]) == 14
