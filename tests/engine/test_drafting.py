import random
from itertools import accumulate
from operator import mul

import pytest

from pannier.engine.generate.ngrams import NGrams, first_rates
from pannier.engine.generate.speculation.pass_costs import PassCosts
from pannier.engine.generate.speculation.prices import Prices
from pannier.engine.schedule.step_costs import StepCosts

CPU_MS = {1: 10, 2: 19, 3: 23, 4: 25, 8: 32, 16: 47}
FLAT_THEN_STEEP_MS = {1: 33, 2: 33, 3: 33, 4: 36, 5: 60, 8: 64, 16: 124}


def measured(milliseconds, times=30):
    pace = StepCosts()
    for size, cost in [*milliseconds.items()] * times:
        pace.record_decode(size, cost / 1000, drafted=size > 1)
    return pace


def paced(milliseconds):
    return measured(milliseconds).decode_s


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
    pace = measured({1: 10, 4: 25})
    for _ in range(30):
        pace.record_decode(1, 0.030, drafted=False)

    old_doubt, fresh_doubt = 0.2 * (1 / 29 + 30 / 200), 0.2 / 59  # by their readings, and the steps since the last
    assert pace.decode_s(4) / pace.decode_s(1) == pytest.approx(2.5 * (1 - old_doubt) / (1 - fresh_doubt))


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
    prices = Prices(1, 16, paced(milliseconds))

    assert prices.best_pass([chance], chance, drafted, lambda _: 0.005, is_first=not drafted)[0] == count


@pytest.mark.parametrize(
    ("four_tokens_ms", "is_first", "count"),
    [(50, True, 2), (63, True, 0), (63, False, 1)],
    ids=["clear gain", "gain within the noise", "later pass"],
)
def test_draft_model_begins_for_a_whole_batch_or_not_at_all(four_tokens_ms, is_first, count):
    prices = Prices(2, 16, paced({2: 44, 3: 46, 4: four_tokens_ms, 8: 150}))

    assert prices.best_pass([0.65, 0.6], 0.65, 0, lambda _: 0.006, is_first=is_first)[0] == count


def test_size_that_looked_a_little_too_dear_once_gets_another_try():
    pace = measured({1: 40})
    choices = []
    for _ in range(12):
        pace.record_decode(2, 0.062, drafted=True)
        choices += Prices(1, 16, pace.decode_s).lengths([[0.55]])

    assert (choices[1], choices[-1]) == (1, 0)


def test_size_that_looked_a_little_too_dear_long_ago_gets_another_try():
    pace, choices = measured({1: 40, 2: 62}), []
    for _ in range(200):
        pace.record_decode(1, 0.040, drafted=False)
        choices += Prices(1, 16, pace.decode_s).lengths([[0.55]])

    assert (choices[0], choices[-1]) == (0, 1)


def test_pass_that_catches_up_does_not_make_the_usual_one_look_dear():
    costs = PassCosts()
    for tokens, seconds in [(1, 0.008), (7, 0.02)] * 30:
        costs.record(1, tokens, seconds, step_s=0.04)

    assert costs.pass_s(1, 0.04) == pytest.approx(0.008, rel=0.01)


def test_size_that_comes_back_corrects_its_own_cost_and_no_other():
    pace = measured({1: 60, 2: 44})
    for _ in range(20):
        pace.record_decode(2, 0.044, drafted=False)
    pace.record_decode(1, 0.040, drafted=False)

    assert (pace.decode_s(1), pace.decode_s(2)) == pytest.approx((0.050, 0.044), rel=0.01)


@pytest.mark.parametrize(
    ("prefills", "seconds"), [([(50, 0.5), (30, 5.0)], 0.16), ([(30, 5.0)], 0.1), ([(8, 0.08)] * 2, 0.1)]
)
def test_untried_size_costs_at_least_its_part_of_a_prefill_that_was_no_warm_up(prefills, seconds):
    pace = measured({4: 54})
    for prefill in prefills:
        pace.record_prefill(*prefill)

    assert pace.decode_s(16) == pytest.approx(seconds, rel=0.01)


def test_one_slow_first_step_does_not_rule_a_size_out():
    pace = StepCosts()
    for size, seconds in [(1, 0.03), (1, 0.03), (4, 0.9), (4, 0.036)]:
        pace.record_decode(size, seconds, drafted=size > 1)

    assert pace.decode_s(4) == pytest.approx(0.036 * 0.8)  # a lone reading is doubted


def test_prompts_are_read_in_smaller_chunks_while_answers_run():
    pace = StepCosts()
    pace.record_prefill(500, 1.0)

    assert (pace.prefill_budget(streams_waiting=True), pace.prefill_budget(streams_waiting=False)) == (192, 1472)
