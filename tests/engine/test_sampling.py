from collections import Counter

import numpy as np
import pytest

from pannier.engine.generate.ranking import shortlists, top, tops
from pannier.engine.generate.sampling import Draws, Sampler
from pannier.engine.generate.thinking import Thinking
from pannier.engine.ipc.work import Sampling
from pannier.errors import RunnerError

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


def shares(history=(), **options):
    sampler = Sampler(Sampling(**{"seed": 1, "temperature": 1, "top_k": 0, "top_p": 1} | options))
    logits = np.log(PROBABILITIES).astype(np.float32)
    counts = Counter(sampler.sample(logits.copy(), list(history), index) for index in range(3000))
    return [counts[token] / 3000 for token in range(5)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.3, "top_k": 40}, [0, 0.4, 0, 0.25, 0.2]),
        ({"typical_p": 0.4}, [0, 0, 0, 0.25, 0.2]),
        ({"logit_bias": {1: -100, 2: np.log(8)}}, [0.1, 0, 0.4, 0.25, 0.2]),
        ({"history": [1, 1, 3], "presence_penalty": np.log(2)}, [0.1, 0.2, 0.05, 0.125, 0.2]),
        ({"history": [1, 1, 3], "frequency_penalty": np.log(2)}, [0.1, 0.1, 0.05, 0.125, 0.2]),
        ({"history": [3, -7, 1], "repeat_penalty": 2, "repeat_last_n": 2}, [0.1, 0.16, 0.05, 0.25, 0.2]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_options_say(options, weights):
    assert shares(**options) == pytest.approx(np.array(weights) / sum(weights), abs=0.03)


def test_draw_depends_on_seed_and_place_alone():
    def answer(seed, places):
        sampler = Sampler(Sampling(seed))
        return {place: sampler.sample(np.zeros(40, np.float32), [], place) for place in places}

    assert answer(1, range(20)) == answer(1, reversed(range(20))) != answer(2, range(20))


@pytest.mark.parametrize(("size", "count"), [(50_000, 40), (50_000, 3000), (2049, 256), (10, 40)])
def test_top_is_what_a_full_sort_gives(size, count):
    logits = np.random.default_rng(0).normal(size=size).astype(np.float32)
    logits[-1] = 9

    assert top(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


@pytest.mark.parametrize(("size", "count"), [(100, 5), (5000, 1), (50257, 40), (50257, 1000)])
def test_rows_ranked_together_are_ranked_as_each_alone(size, count):
    rows = np.random.default_rng(0).standard_normal((5, size), np.float32).round(2)  # with ties
    rows[1, -1], rows[2, 3:], rows[3] = 9, -np.inf, np.nan

    assert [ids.tolist() for ids in tops(rows, count)] == [top(logits, count).tolist() for logits in rows]


def test_draws_from_shortlists_are_those_from_whole_rows_or_else_are_left_to_them():
    local = [{}, {"temperature": 0}, {"top_k": 7, "min_p": 0.3}, {"top_p": 0}, {"top_k": 64, "top_p": 1}]
    local += [{"repeat_penalty": 1.3}, {"presence_penalty": 1.5, "temperature": 0}, {"logit_bias": {4999: -100}}]
    too_deep = [{"top_k": 200}, {"top_k": 60, "presence_penalty": 50}]
    samplers = [Sampler(Sampling(seed, **options)) for seed, options in enumerate(local + too_deep)]
    for place in range(40):
        rows = 2 * np.random.default_rng(place).standard_normal((len(samplers), 5000), np.float32)
        rows = rows.round(2) if place % 2 else rows  # with ties
        rows[:, -1] = 8
        histories = [top(logits, 50).tolist() for logits in rows]
        draws = [(sampler, history, place) for sampler, history in zip(samplers, histories, strict=True)]
        ids, scores = shortlists(rows, 96)

        drawn = Draws(draws).tokens((ids[:, ::-1], scores[:, ::-1]))

        pairs = zip(rows, draws, strict=True)
        alone = [sampler.sample(logits, history, place) for logits, (sampler, history, _) in pairs]
        assert drawn == [*alone[: len(local)], None, None]


def test_sampler_that_may_raise_a_small_logit_takes_no_shortlist():
    raising = {"repeat_penalty": 0.9}, {"frequency_penalty": -1}, {"logit_bias": {1: 2.0}}, {"top_k": 0}

    assert [Sampler(Sampling(0, **options)).shortlist for options in raising] == [0] * 4


def test_guess_from_similar_logits_is_right_far_more_often_than_an_independent_draw_could_be():
    rng, sampler, hits = np.random.default_rng(0), Sampler(Sampling(0)), 0
    for place in range(300):
        logits = rng.standard_normal(40, np.float32) / 2  # no token has a chance over a sixth
        similar = logits + rng.standard_normal(40, np.float32) / 10
        hits += sampler.guess(similar, [], place).token == sampler.sample(logits, [], place)

    assert hits > 0.75 * 300


def test_masked_tokens_are_never_candidates():
    logits = np.full(50_000, -np.inf, np.float32)
    logits[[7, 9]] = 1, 2

    assert top(logits, 40).tolist() == [9, 7]


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 0}])
def test_logits_that_are_not_numbers_fail_the_request(options):
    with pytest.raises(RunnerError, match="finite"):
        Sampler(Sampling(0, **options)).sample(np.full(5000, np.nan, np.float32), [], 0)


def test_spent_thinking_is_closed_from_wherever_its_closing_text_had_got_to():
    thinking = Thinking(b"</think>", budget=2)

    assert not thinking.accept(b"so") and not thinking.spent
    assert not thinking.accept(b" </th") and thinking.spent
    assert thinking.rest == b"ink>"
    assert thinking.overshoots(b"ink>Hi") and not thinking.overshoots(b"ink>\n")
    assert thinking.accept(b"ink>")
