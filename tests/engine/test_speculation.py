"""Drafts on generated models: they never change an answer, and are used when they pay."""

import json

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from pannier.engine.generate.speculation import slots
from tests.support import drafted, tiny
from tests.support.drafted import SHAPE, Loop

GREEDY = {"temperature": 0}
WHOLE_ROWS = {"top_k": 0, "top_p": 1}  # no candidate is at the edge of a filter, where rounding would decide


def answers(loop, **options):
    loop.ask("Once upon a time", sampling=GREEDY, **options)
    loop.finish()
    loop.ask("Once more", 40, sampling=WHOLE_ROWS, **options)
    loop.ask("And again", 30, sampling=GREEDY | {"repeat_penalty": 1.2}, **options)
    return loop.finish()


def plain(path, **options):
    with Loop(path, speculate=False) as loop:
        return answers(loop, **options)


@pytest.mark.parametrize("arch", ["llama", "gemma3", "qwen35"])
def test_model_that_is_its_own_draft_is_nearly_always_right_and_says_the_same(arch, tmp_path):
    path = tiny.write(arch, tmp_path)
    with Loop(path, path) as loop:
        found = answers(loop)

        assert loop.total("accepted_tokens") > max(40, 0.9 * loop.total("drafted_tokens"))
    assert found == plain(path)


@pytest.mark.parametrize("layout", ["built in", "side file", "assistant"])
def test_head_says_the_same_also_across_a_larger_pool(layout, tmp_path):
    path, side = drafted.with_assistant(tmp_path) if layout == "assistant" else (drafted.with_head(tmp_path), None)
    side = drafted.with_head(tmp_path, head_only=True) if layout == "side file" else side
    with Loop(path, side, "side head" if side else "own head") as loop:
        step = loop.generator.step

        def step_and_grow():
            if len(loop.outputs[0]) > 8 and loop.context.shape == SHAPE:
                loop.generator.resize(replace(SHAPE, pool_tokens=4096), 0)
            return step()

        loop.generator.step = step_and_grow
        found = answers(loop)

        assert loop.passes > 20 and 20 < loop.total("accepted_tokens") < loop.total("drafted_tokens")
    assert found == plain(path)


def test_draft_that_is_always_wrong_costs_under_two_percent(tmp_path):
    path, other, results = tiny.write("llama", tmp_path), tiny.write("llama", tmp_path, seed=5, vocabulary=300), []
    for draft in None, other:
        with Loop(path, draft) as loop:
            for number in range(3):
                loop.ask(f"Story {number}", 300, sampling=WHOLE_ROWS)
                loop.finish()
            results.append(loop.now)

    assert loop.passes and results[1] < 1.02 * results[0]


def test_long_prompt_is_not_read_for_a_short_answer_and_only_its_end_for_a_long_one(tmp_path):
    path = tiny.write("llama", tmp_path)
    with Loop(path, path) as loop:
        read = []
        loop.draft_s = lambda tokens: read.append(tokens) or 0.003 + 0.0006 * tokens
        for opening in "abc":
            loop.ask(opening + " long prompt a" * 100, 8)
            loop.finish()
        assert not read

        loop.ask("a long prompt " * 101, 40)
        loop.finish()
        assert 128 <= sum(read) < 400


@pytest.mark.parametrize(("last_length", "at_once"), [(60, True), (4, False)])
def test_prompt_is_read_at_once_if_the_last_answer_was_long(last_length, at_once, tmp_path):
    path = tiny.write("llama", tmp_path)
    with Loop(path, path) as loop:
        for length in 60, last_length:
            loop.ask("Once upon a time", length)
            loop.finish()
        loop.passes = 0

        loop.ask("A prompt of some length. " * 4, 60)
        while not any(output.tokens for output in loop.outputs[-1]):
            loop.generator.step()
        assert not loop.passes
        loop.generator.step()

        assert bool(loop.passes) == at_once


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_good_draft_never_slows_a_batch_that_arithmetic_bounds(count, tmp_path):
    path, results = tiny.write("llama", tmp_path), []
    for draft in None, path:
        with Loop(path, draft, shape=replace(SHAPE, slots=8)) as loop:
            loop.step_s = lambda tokens: 0.005 + 0.011 * max(tokens, 3.3)
            loop.draft_s = lambda tokens: 0.007 + 0.001 * tokens
            for turn in range(4):
                for number in range(count):
                    loop.ask(f"{turn}{number}. Tell a story of some length.", 48, sampling=WHOLE_ROWS)
                loop.finish()
            results.append(loop.now)

    assert results[1] < (0.9 if count == 1 else 1.005) * results[0]


def test_drafts_come_back_soon_after_their_passes_were_slow_for_a_while(tmp_path):
    path, passes = tiny.write("llama", tmp_path), []
    with Loop(path, path) as loop:
        for pass_s in 0.008, 0.08, 0.008:
            loop.draft_s, loop.passes = lambda tokens, pass_s=pass_s: pass_s + 0.001 * tokens, 0
            loop.ask(f"Story {len(passes)}", 200, sampling=WHOLE_ROWS)
            loop.finish()
            passes.append(loop.passes)

    assert passes[1] < passes[0] / 5 and passes[2] > passes[0] / 2, passes


def test_answers_that_outgrow_the_draft_or_shift_go_on_being_drafted(tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "_LONGEST_TEXT", 128)
    path, options = (
        drafted.with_head(tmp_path),
        {"context": 90, "shift_keep": 4, "sampling": GREEDY | {"presence_penalty": 3}},
    )
    texts = []
    for draft, kind in (None, "model"), (path, "model"), (None, "own head"):
        with Loop(path, draft, kind, speculate=bool(texts)) as loop:
            loop.ask("Once upon a time", 200, **options)
            texts.append(loop.finish())
            assert len(texts) == 1 or sum(output.accepted_tokens for output in loop.outputs[0][-20:]) > 5

    assert texts[0] == texts[1] == texts[2]


@pytest.mark.parametrize("kind", ["model", "side head"])
def test_draft_is_given_up_in_the_middle_of_an_answer(kind, tmp_path):
    path, draft = [tiny.write("llama", tmp_path)] * 2 if kind == "model" else drafted.with_assistant(tmp_path)
    with Loop(path, draft, kind) as loop:
        loop.ask("Once upon a time", sampling=GREEDY)
        while not loop.total("accepted_tokens"):
            loop.generator.step()
        loop.generator.resize(SHAPE, 0, keep_draft=False)
        passes, found = loop.passes, loop.finish()

    assert (loop.passes, found[0]) == (passes, plain(path)[0])


def test_paused_answer_leaves_its_place_in_the_draft_to_one_that_runs(tmp_path):
    path = tiny.write("llama", tmp_path)
    with Loop(path, path, shape=replace(SHAPE, slots=1)) as loop:
        loop.ask("Nightly", 40, yields=True)
        while not loop.total("accepted_tokens"):
            loop.generator.step()
        loop.ask("Urgent", 40)
        loop.finish()

        assert all(sum(output.accepted_tokens for output in outputs) > 20 for outputs in loop.outputs)


def test_assistant_drafts_for_answers_that_fill_the_pool_and_pause_each_other(tmp_path):
    path, assistant = drafted.with_assistant(tmp_path)
    with Loop(path, assistant, "side head", shape=replace(SHAPE, pool_tokens=256)) as loop:
        loop.generator.keep_pool()
        loop.ask("One", 180, context=256)
        loop.ask("Two", 180, context=256)

        assert [len(text) for text in loop.finish()] == [180, 180] and loop.passes


@pytest.mark.parametrize("with_model", [False, True])
def test_tokens_that_a_grammar_forces_are_drafts(with_model, tmp_path):
    fields = {name: {"enum": ["yes", "no", 7]} for name in ("first_of_many_fields", "another_long_name", "the_last")}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    path = tiny.write("llama", tmp_path)
    with Loop(path, path if with_model else None) as loop:
        loop.ask("Describe", 100, grammar=grammar, sampling=GREEDY)
        [text] = loop.finish()

        assert loop.total("accepted_tokens") == loop.total("drafted_tokens") > 0.6 * len(text)
    with Loop(path, speculate=False) as loop:
        loop.ask("Describe", 100, grammar=grammar, sampling=GREEDY)
        assert loop.finish() == [text] and list(json.loads(text)) == list(fields)
