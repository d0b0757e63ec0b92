"""Runs when CHAT_TEMPLATES names llama.cpp's `models/templates` folder."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from pannier.chat.templates import choosing
from pannier.chat.templates.interface import Conversation
from pannier.chat.templates.jinja import JinjaTemplate
from tests.support.conversations import ANSWER, CALL, CALLING, QUESTION, RESULT, ROUND_TRIP, SYSTEM, THANKS, WEATHER

FOLDER = Path(os.environ.get("CHAT_TEMPLATES", ""))
pytestmark = pytest.mark.skipif("CHAT_TEMPLATES" not in os.environ, reason="CHAT_TEMPLATES is not set")

NOT_FOR_CHAT = ("-tts", "translategemma", "Qwen3-ASR")
NO_PLACE_FOR_CALLS = ("gemma-2", "rwkv-world", "Phi-3.5")


def names_but(parts):
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if not any(part in path.stem for part in parts))


def real(name):
    return JinjaTemplate((FOLDER / f"{name}.jinja").read_text("utf-8"), "<bos>", "<eos>")


@pytest.mark.parametrize("name", names_but(NOT_FOR_CHAT))
def test_template_shows_a_whole_chat(name):
    messages = (SYSTEM, QUESTION, ANSWER, THANKS)

    text = real(name).render(Conversation(messages))

    assert [message.content for message in messages if message.content not in text] == []


@pytest.mark.parametrize("name", names_but(NOT_FOR_CHAT + NO_PLACE_FOR_CALLS))
def test_template_shows_a_whole_tool_round_trip(name):
    text = real(name).render(Conversation(ROUND_TRIP, (WEATHER,), think=True))

    assert [word for word in ("A city", "Bergen", *(m.content for m in ROUND_TRIP)) if word not in text] == []
    assert text.count("get_weather") >= 2


SECOND_CALL = replace(CALL, arguments={"city": "Oslo", "exact": True, "near": {"b": "x", "a": 1.5}}, id="call_2")
SECOND_RESULT = replace(RESULT, tool_call_id=SECOND_CALL.id)
CHATS = [
    (QUESTION,),
    (SYSTEM, QUESTION, ANSWER, THANKS),
    (QUESTION, CALLING, RESULT),
    (QUESTION, replace(CALLING, tool_calls=(CALL, SECOND_CALL)), RESULT, SECOND_RESULT, CALLING, RESULT),
    ROUND_TRIP,
]


@pytest.mark.parametrize(
    ("ours", "switch", "theirs"),
    [
        ("qwen3.5", "", "Qwen3.5-4B"),
        ("qwen3-coder", "", "Qwen3-Coder"),
        ("gemma4", "large", "google-gemma-4-31B-it"),
        ("glimmer", "", "muse-glimmer"),
        ("laguna", "", "poolside-Laguna-XS.2"),
        ("laguna", "compact", "poolside-Laguna-S-2.1"),
        ("nemotron", "", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_our_template_writes_what_the_models_own_does(ours, switch, theirs):
    ours, theirs = JinjaTemplate(choosing.builtin(ours, switch).text, "<bos>", "<eos>"), real(theirs)

    for chat in (Conversation(m, tools, think) for m in CHATS for tools in ((), (WEATHER,)) for think in (True, False)):
        assert ours.render(chat) == theirs.render(chat)


def test_our_qwen3_vl_writes_what_qwen3_does_and_opens_the_thinking():
    ours, theirs = JinjaTemplate(choosing.builtin("qwen3-vl", "thinks").text, "", ""), real("Qwen-Qwen3-0.6B")

    for chat in (Conversation(messages, tools, True) for messages in CHATS for tools in ((), (WEATHER,))):
        assert ours.render(chat) == theirs.render(chat) + "<think>\n"
