import random
from itertools import accumulate
from operator import mul

import pytest

from pannier.engine.generate.ngrams import NGrams, first_rates
from pannier.engine.generate.speculation.prices import Prices
from pannier.engine.schedule.step_costs import StepCosts

CPU_MS = {1: 10, 2: 19, 3: 23, 4: 25, 8: 32, 16: 47}
FLAT_THEN_STEEP_MS = {1: 33, 2: 33, 3: 33, 4: 36, 5: 60, 8: 64, 16: 124}


def paced(milliseconds):
    pace = StepCosts()
    for size, cost in [*milliseconds.items()] * 2:
        pace.record_decode(size, cost / 1000, drafted=size > 1)
    return pace.decode_s


def chances(ngrams, limit):
    ngrams.search()
    return list(accumulate((chance for _, chance in ngrams.guesses([], limit)), mul))


def lengths(rows, most_tokens, milliseconds):
    return Prices(len(rows), most_tokens, paced(milliseconds)).lengths(rows)


def test_guess_continues_the_longest_match_rather_than_the_latest():
    ngrams = NGrams([1, 2, 3, 4, 50, 51, 9, 3, 4, 60], first_rates())
    for token in 1, 2, 3, 4:
        ngrams.accept(token)
    ngrams.search()

    assert [token for token, _ in ngrams.guesses([], 2)] == [50, 51]
    assert [token for token, _ in ngrams.guesses([50], 2)] == [51]
    assert not list(ngrams.guesses([60], 2))


def test_guess_never_reaches_into_an_image():
    ngrams = NGrams([*range(20), -6, -4], first_rates())
    for token in range(18):
        ngrams.accept(token)

    assert len(chances(ngrams, 10)) == 2


def test_copying_is_trusted_and_noise_is_not():
    rng = random.Random(0)
    source = [rng.randrange(1000) for _ in range(200)]
    copying, noise = NGrams(source, first_rates()), NGrams(source, first_rates())
    for token in source[:100]:
        copying.accept(token)
        noise.accept(rng.randrange(1000))

    assert lengths([chances(copying, 15)], 16, CPU_MS) == [15]
    assert lengths([chances(noise, 15)], 16, CPU_MS) == [0]


def test_what_one_answer_learnt_of_a_model_holds_for_the_next():
    rng, usual = random.Random(0), first_rates()
    noise = NGrams([], usual)
    for _ in range(500):
        noise.accept(rng.randrange(6))
    taught, untaught = NGrams([1, 2, 3, 4, 5], usual), NGrams([1, 2, 3, 4, 5], first_rates())
    for token in 1, 2, 3, 4:
        taught.accept(token)
        untaught.accept(token)

    assert chances(taught, 1)[0] < 0.6 * chances(untaught, 1)[0]


def test_same_guess_pays_on_a_gpu_but_not_on_a_cpu():
    rows = [[0.6, 0.35, 0.2]]

    assert lengths(rows, 16, CPU_MS) == [0]
    assert lengths(rows, 16, {1: 5, 4: 5.5, 16: 7}) == [3]


def test_old_timing_of_a_larger_batch_does_not_look_cheap_once_the_cache_is_deeper():
    pace = StepCosts()
    for size, seconds in [*[(1, 0.010), (4, 0.025)] * 2, *[(1, 0.030)] * 30]:
        pace.record_decode(size, seconds, drafted=size > 1)

    assert pace.decode_s(4) / pace.decode_s(1) == pytest.approx(2.5)


def test_room_in_a_batch_goes_to_the_surest_guesses():
    rows = [[0.99] * 8, [0.3, 0.1], []]

    assert lengths(rows, 8, CPU_MS) == [5, 0, 0]


def test_draft_stops_where_the_costs_turn_steep():
    assert lengths([[0.8, 0.6, 0.5, 0.3, 0.2]], 16, FLAT_THEN_STEEP_MS) == [3]


@pytest.mark.parametrize(
    ("chance", "drafted", "milliseconds", "count"),
    [
        (0.65, 0, FLAT_THEN_STEEP_MS, 1),
        (0.1, 0, FLAT_THEN_STEEP_MS, 0),
        (0.3, 3, FLAT_THEN_STEEP_MS, 0),
        (0.65, 0, CPU_MS, 0),
    ],
)
def test_draft_model_runs_only_if_its_next_token_is_worth_the_pass_and_the_place(chance, drafted, milliseconds, count):
    assert Prices(1, 16, paced(milliseconds)).best_pass([chance], chance, drafted, lambda _: 0.005)[0] == count


def test_one_slow_first_step_does_not_rule_a_size_out():
    pace = StepCosts()
    for size, seconds in [(1, 0.03), (1, 0.03), (4, 0.9), (4, 0.036)]:
        pace.record_decode(size, seconds, drafted=size > 1)

    assert pace.decode_s(4) == pytest.approx(0.036)


def test_prompts_are_read_in_smaller_chunks_while_answers_run():
    pace = StepCosts()
    pace.record_prefill(500, 1.0)

    assert (pace.prefill_budget(streams_waiting=True), pace.prefill_budget(streams_waiting=False)) == (192, 1472)
