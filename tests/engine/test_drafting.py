import random

import pytest

from pannier.engine.generate.speculation import Drafter, draft_lengths, first_rates
from pannier.engine.schedule.step_costs import StepCosts

CPU_MS = {1: 10, 2: 19, 3: 23, 4: 25, 8: 32, 16: 47}


def paced(milliseconds):
    pace = StepCosts()
    for size, cost in milliseconds.items():
        pace.record_decode(size, cost / 1000, drafted=size > 1)
    return pace.decode_cost


def test_guess_continues_the_longest_match_rather_than_the_latest():
    drafter = Drafter([1, 2, 3, 4, 50, 51, 9, 3, 4, 60], first_rates())
    for token in 1, 2, 3, 4:
        drafter.accept(token)

    assert drafter.draft(2) == [50, 51]


def test_guess_never_reaches_into_an_image():
    drafter = Drafter([*range(20), -6, -4], first_rates())
    for token in range(18):
        drafter.accept(token)

    assert len(drafter.chances(10)) == 2


def test_copying_is_trusted_and_noise_is_not():
    rng = random.Random(0)
    source = [rng.randrange(1000) for _ in range(200)]
    copying, noise = Drafter(source, first_rates()), Drafter(source, first_rates())
    for token in source[:100]:
        copying.accept(token)
        noise.accept(rng.randrange(1000))

    assert draft_lengths({"a": copying.chances(15)}, 16, paced(CPU_MS)) == {"a": 15}
    assert draft_lengths({"a": noise.chances(15)}, 16, paced(CPU_MS)) == {}


def test_what_one_answer_learnt_of_a_model_holds_for_the_next():
    rng, usual = random.Random(0), first_rates()
    noise = Drafter([], usual)
    for _ in range(500):
        noise.accept(rng.randrange(6))
    taught, untaught = Drafter([1, 2, 3, 4, 5], usual), Drafter([1, 2, 3, 4, 5], first_rates())
    for token in 1, 2, 3, 4:
        taught.accept(token)
        untaught.accept(token)

    assert taught.chances(1)[0] < 0.6 * untaught.chances(1)[0]


def test_same_guess_pays_on_a_gpu_but_not_on_a_cpu():
    chances = {"a": [0.6, 0.35, 0.2]}

    assert draft_lengths(chances, 16, paced(CPU_MS)) == {}
    assert draft_lengths(chances, 16, paced({1: 5, 4: 5.5, 16: 7})) == {"a": 3}


def test_old_timing_of_a_larger_batch_does_not_look_cheap_once_the_cache_is_deeper():
    pace = StepCosts()
    for size, seconds in [(1, 0.010), (4, 0.025), *[(1, 0.030)] * 30]:
        pace.record_decode(size, seconds, drafted=size > 1)

    assert pace.decode_cost(4) / pace.decode_cost(1) == pytest.approx(2.5)


def test_room_in_a_batch_goes_to_the_surest_guesses():
    chances = {"sure": [0.99] * 8, "unsure": [0.3, 0.1], "none": []}

    assert draft_lengths(chances, 8, paced(CPU_MS)) == {"sure": 5}


def test_prompts_are_read_in_smaller_chunks_while_answers_run():
    pace = StepCosts()
    pace.record_prefill(500, 1.0)

    assert (pace.prefill_budget(streams_waiting=True), pace.prefill_budget(streams_waiting=False)) == (192, 1472)
