import math

import pytest

from pannier.chat import jobs
from pannier.errors import InvalidRequestError
from pannier.options import RULES, Options, check, parse, recommended, resolve
from pannier.planner.plan import LoadOptions

NUMBERS = [name for name, rule in RULES.items() if rule.type in (int, float)]


def test_request_beats_model_beats_default():
    options = resolve({"top_k": 3, "top_p": None}, {"top_k": 5, "top_p": 0.5})

    assert (options.top_k, options.top_p, options.temperature) == (3, 0.5, 0.8)


@pytest.mark.parametrize("value", [math.nan, math.inf, "many", True, [1]], ids=lambda v: str(v)[:8])
def test_every_number_refuses_nonsense_by_name(value):
    for name in NUMBERS:
        with pytest.raises(InvalidRequestError, match=f'option "{name}" must be'):
            check({name: value})


@pytest.mark.parametrize("stop", [7, [1], ["x"] * 257, ["x" * 1025]], ids=["bare", "number", "many", "long"])
def test_stop_is_a_short_array_of_strings(stop):
    with pytest.raises(InvalidRequestError, match='option "stop"'):
        check({"stop": stop})


def test_values_that_mean_off_or_automatic_are_read_as_in_ollama():
    given = {"repeat_penalty": 0, "num_predict": 0, "num_thread": -1, "num_ctx": -1, "top_p": 95, "temperature": -1}

    assert list(check(given).values()) == [1, -1, 0, 0, 1, 0]
    assert check({"top_k": "5", "stop": "end", "seed": "", "num_gpu": 10**400}) == {
        "top_k": 5,
        "stop": ("end",),
        "num_gpu": 2**31 - 1,
    }


def test_gguf_recommends_sampling_in_its_own_names():
    metadata = {
        "general.sampling.temp": 0.6000000238,
        "general.sampling.top_k": "x",
        "general.sampling.min_p": math.nan,
    }

    assert recommended(metadata) == {"temperature": 0.6}


def test_unknown_names_and_empty_stops_are_dropped_and_floats_are_cut():
    assert check({"mirostat": 2, "top_k": 7.9, "stop": ["", "a"]}) == {"top_k": 7, "stop": ("a",)}


def test_bad_parameter_of_a_model_is_blamed_on_it_unless_the_request_replaces_it():
    with pytest.raises(InvalidRequestError, match='the model\'s option "top_p"'):
        resolve({}, {"top_p": []})
    assert resolve({"top_p": 1}, {"top_p": []}).top_p == 1


def test_text_is_read_by_the_type_of_its_option():
    texts = {"top_k": "5", "top_p": ".5", "use_mmap": "False", "stop": "5"}

    assert [parse(name, text) for name, text in texts.items()] == [5, 0.5, False, ["5"]]


@pytest.mark.parametrize(("name", "text"), [("top_k", "many"), ("top_p", "nan"), ("use_mmap", "2"), ("colour", "1")])
def test_bad_text_names_its_option(name, text):
    with pytest.raises(InvalidRequestError, match=name):
        parse(name, text)


def test_seed_is_random_only_when_left_open():
    def seeds(seed):
        return {jobs.sampling(Options(seed=seed), {}, 10).seed for _ in range(3)}

    assert (len(seeds(-1)), seeds(0)) == (3, {0})


def test_only_what_the_request_sets_is_wished_of_the_planner():
    assert jobs.load_options(Options()) == LoadOptions()
    assert jobs.load_options(Options(num_gpu=0, main_gpu=0, num_thread=2)) == LoadOptions(
        gpu_layers=0, main_gpu=0, threads=2
    )
