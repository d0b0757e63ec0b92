"""Our own templates, each with the parser that goes with it."""

import pytest
from msgspec.structs import replace

from pannier.chat.templates.choosing import RENDERERS, abilities, builtin
from pannier.chat.templates.interface import Conversation
from tests.support.conversations import CALL, CALLING, QUESTION, RESULT, ROUND_TRIP, WEATHER
from tests.support.output import parse

SOURCES = {name: builtin(*row) for name, row in RENDERERS.items()} | {"smollm2": builtin("smollm2")}


@pytest.mark.parametrize("name", [name for name in SOURCES if "tools" in abilities(SOURCES[name])])
def test_template_shows_a_round_trip_and_its_parser_reads_the_calls_back(name):
    template, format = SOURCES[name].load(), SOURCES[name].format
    calling = replace(CALLING, tool_calls=(CALL, CALL))

    text = template.render(Conversation(ROUND_TRIP, (WEATHER,), think=True))
    calls = template.render(Conversation((QUESTION, calling, RESULT, RESULT), (WEATHER,))).partition("Tromsø?")[2]

    assert [word for word in ("A city", *(m.content for m in ROUND_TRIP)) if word not in text] == []
    assert parse(format, calls, (WEATHER,)).calls == ((CALL.name, CALL.arguments),) * 2


def test_qwen38_says_its_level_in_the_system_text():
    template = SOURCES["qwen3.8"].load()

    assert "effort is set to xhigh" in template.render(Conversation((QUESTION,), think="high"))
    assert "effort" not in template.render(Conversation((QUESTION,), think="medium"))


@pytest.mark.parametrize("thought", ["", " to=self<|message|>Hm.<|eom|><|start|>assistant"])
def test_muses_recipients_stay_out_of_the_content(thought):
    format = builtin("plain", parser="glimmer").format

    for tools in ((), (WEATHER,)):
        parsed = parse(format, list(thought + " to=user<|message|>Set to=3."), tools)
        assert (parsed.thinking, parsed.content) == ("Hm." if thought else "", "Set to=3.")
