"""Other tests lean on these properties of the generated models."""

import numpy as np
import pytest

from tests.support import scripted, tiny
from tests.support.logits import Direct

PROMPT = np.random.default_rng(0).integers(32, 127, 200).tolist()


@pytest.mark.parametrize("arch", tiny.ARCHITECTURES)
def test_tiny_logits_depend_on_the_distant_context_and_not_on_the_batch(arch, tmp_path):
    with Direct(tiny.write(arch, tmp_path)) as model:
        whole = model.read(PROMPT)
        model.clear()
        in_parts = [model.read(part) for part in (PROMPT[:150], PROMPT[150:-1], PROMPT[-1:])][-1]
        model.clear()
        other_start = model.read([65] * 10 + PROMPT[10:])
        answer = bytes(model.greedy([10], 50)).decode("ascii")
    with Direct(tiny.write(arch, tmp_path), adapter=tiny.lora(arch, tmp_path)) as model:
        adapted = model.read(PROMPT)

    assert abs(whole - in_parts).max() < 0.1
    assert abs(whole - other_start).max() > 0.5
    assert abs(whole - adapted).max() > 0.5
    assert len(answer) == 50


@pytest.mark.parametrize("arch", ["gemma3", "qwen2vl"])
def test_tiny_models_tell_images_apart(arch, tmp_path):
    red, blue = (np.full((112, 112, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255)))
    with Direct(tiny.write(arch, tmp_path)) as model:
        first, second = (model.look(tiny.projector(arch, tmp_path), image, "See ", "?") for image in (red, blue))

    assert abs(first - second).max() > 0.5


def recite(path, prompt):
    with Direct(path) as model:
        return [model.piece(token) for token in model.greedy(model.tokenize(prompt), 500)]


def test_script_is_recited_with_repeats_special_tokens_and_split_characters(tmp_path):
    script = [
        b"<call>",
        b"caf\xc3",
        b"\xa9",
        b" la",
        b" di",
        b"<call>",
        b" la",
        b"!",
        *(b" w%d" % n for n in range(150)),
    ]

    assert recite(scripted.write(tmp_path, script, special=["<call>"]), "caf la! <call> w3\n" * 20) == script


def test_cue_in_the_prompt_selects_its_script(tmp_path):
    cues = {"weather": ["<think>", "Look", "</think>", "Sunny"], "degrees": ["Warm"]}
    path = scripted.write(tmp_path, ["Hello"], cues=cues, special=["<think>", "</think>"])

    assert recite(path, "hi\n") == [b"Hello"]
    assert recite(path, "the weather?\n") == [b"<think>", b"Look", b"</think>", b"Sunny"]
    assert recite(path, "the weather?\n<think>") == [b"Look", b"</think>", b"Sunny"]
    assert recite(path, "20 degrees is the weather\n") == [b"Warm"]


def test_script_goes_on_after_tokens_that_a_grammar_forced(tmp_path):
    with Direct(scripted.write(tmp_path, ["one", " two"])) as model:
        first = model.greedy([10], 1)
        rest = model.greedy([*first, *b'{"a":'], 10)

        assert [model.piece(token) for token in first + rest] == [b"one", b" two"]
