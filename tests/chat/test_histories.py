"""Histories, roles and levels that a template would refuse, drop or move."""

import pytest
from msgspec.structs import replace

from pannier.chat import rendering
from pannier.chat.request import Message
from pannier.chat.templates.choosing import written_source
from pannier.chat.templates.interface import Conversation
from pannier.errors import InvalidRequestError
from tests.support.conversations import ANSWER, CALLING, ODD_HISTORIES, QUESTION, RESULT, SYSTEM, THANKS

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
SHOWN = "[{{ m.role }} {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}]"
RULES = {
    "spoken turns alternate": """{% set talk = messages | selectattr('role', 'in', ['user', 'assistant'])
        | rejectattr('tool_calls') | list %}{{ raise_exception('nobody') if not talk }}
        {%- for m in talk %}{{ raise_exception('turns') if (m.role == 'user') != loop.index is odd }}{% endfor %}""",
    "all turns alternate": EACH % "{{ raise_exception('turns') if m.role != loop.cycle('user', 'assistant') }}",
    "one call a turn": EACH % "{{ raise_exception('one') if m.tool_calls and m.tool_calls | length > 1 }}",
    "results follow calls": EACH
    % "{{ raise_exception('whose') if m.role == 'tool' and (loop.first or loop.previtem.role == 'user') }}",
    "the user asks": "{{ raise_exception('nobody') if 'user' not in messages | map(attribute='role') }}",
}
GO_EACH = "{{ range .Messages }}%s{{ end }}"


def render(source, *messages, **fields):
    return rendering.render(written_source(source).load(), Conversation(messages, **fields), with_marks=False)


def lost_words(source):
    lost = []
    for messages in ODD_HISTORIES:
        text = render(source, *messages).text
        words = [m.content for m in messages] + [call.arguments["city"] for m in messages for call in m.tool_calls]
        lost += [word for word in words if word not in text]
    return lost


@pytest.mark.parametrize("rule", RULES)
def test_history_that_the_template_refuses_is_reshaped_with_all_its_text(rule):
    assert lost_words(RULES[rule] + EACH % SHOWN) == []


def test_interrupted_call_keeps_its_form_and_the_text_before_it():
    source = RULES["spoken turns alternate"] + EACH % SHOWN

    before, after = (render(source, QUESTION, CALLING, RESULT, *more).text for more in ((), (THANKS,)))

    assert after == before + "[assistant OK.][user Thanks a lot]"


def test_template_that_refuses_every_shape_gives_its_first_reason():
    with pytest.raises(InvalidRequestError, match="refuses these messages: 1"):
        render(EACH % "{{ raise_exception(messages | length) }}", ANSWER)


@pytest.mark.parametrize(
    "source",
    [
        EACH % "{% if m.role == 'user' %}{{ messages[0].content if not loop.first }}{{ m.content }}{% endif %}",
        GO_EACH % '{{ if eq .Role "user" }}{{ $.System }}{{ .Content }}{{ end }}',
    ],
)
def test_system_message_alone_reaches_a_template_that_shows_it_only_with_a_question(source):
    assert render(source, SYSTEM).text == SYSTEM.content


@pytest.mark.parametrize(
    "source",
    [
        EACH % "{{ m.content }}\n" + "Polite?",
        EACH % "{{ m.content }}\n" + "{{ 'Polite?' if add_generation_prompt }}",
        GO_EACH % "{{ .Content }}\n" + "Polite?",
    ],
)
def test_question_that_a_template_asks_about_the_last_answer_is_kept(source):
    rendered = render(source, QUESTION, ANSWER)

    assert (rendered.text, rendered.continuing) == ("Rain in Tromsø?\nIt is mild.\nPolite?", False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (GO_EACH % "[{{ .Role }} {{ .Content }}]", "[source Pears][user Thanks a lot]"),
        (GO_EACH % '{{ if eq .Role "user" }}{{ .Content }}{{ end }}', "Pears\n\nThanks a lot"),
        (GO_EACH % '{{ if eq .Role "source" }}!{{ else }}{{ .Content }}{{ end }}', "!Thanks a lot"),
        (GO_EACH % '{{ if eq (slice .Role 0 4) "sour" "source" }}!{{ else }}{{ .Content }}{{ end }}', "!Thanks a lot"),
        ("[{{ .Prompt }}]", "[Pears][Thanks a lot]"),
        (EACH % "{{ '!' if m['role'] in ['note', 'source'] else m.content }}", "!Thanks a lot"),
        (EACH % "{{ m.content if m.role == 'user' }}{{ m['source'] }}", "PearsThanks a lot"),
        (EACH % SHOWN, "[source Pears][user Thanks a lot]"),
        (EACH % "{{ m.content if m.role == 'user' else raise_exception('who') }}", "PearsThanks a lot"),
    ],
)
def test_role_goes_to_a_template_that_reads_it_and_else_becomes_the_users(source, expected):
    assert render(source, Message("source", "Pears"), THANKS).text == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ .System }}|" + GO_EACH % '{{ if ne .Role "system" }}[{{ .Content }}]{{ end }}',
        "{{ .System }}|" + GO_EACH % "[{{ .Content }}]",
        EACH % "{{ m.content if m.role == 'system' }}" + EACH % "{{ m.content if m.role != 'system' }}",
    ],
)
def test_late_system_message_leaves_the_earlier_text_as_it_was(source):
    text = render(source, SYSTEM, QUESTION, ANSWER, replace(SYSTEM, content="It is noon."), THANKS).text

    assert text.startswith(render(source, SYSTEM, QUESTION).text)
    assert text.count("It is noon.") == 1


def test_requests_variables_reach_the_template_but_do_not_replace_the_messages():
    variables = {"tone": "dry", "enable_thinking": False, "messages": []}
    source = "{{ messages | length }} {{ tone }} {{ enable_thinking }}"

    assert render(source, QUESTION, think=True, variables=variables).text == "1 dry False"


@pytest.mark.parametrize(
    ("asked", "picky", "open_minded"),
    [("minimal", "low", "low"), ("high", "xhigh", "high"), ("max", "xhigh", "high"), ("ultra", "medium", "medium")],
)
def test_thinking_level_becomes_the_nearest_that_the_template_takes(asked, picky, open_minded):
    effort = "{% set effort = reasoning_effort | default('medium') %}{{ effort }}"
    check = "{{ raise_exception('no') if effort not in ('xhigh', 'medium', 'low') }}"

    texts = [render(source, QUESTION, think=asked).text for source in (effort + check, effort, "{{ .ThinkLevel }}")]

    assert texts == [picky, open_minded, open_minded]


@pytest.mark.parametrize(
    "each",
    [
        "{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}",
        "{% if m.role != 'tool' %}" + SHOWN + "{% endif %}",
        "{% if m.role != 'tool' or loop.previtem.role != 'user' %}" + SHOWN + "{% endif %}",
    ],
    ids=["later calls", "results", "results of no call"],
)
def test_what_a_template_would_drop_without_a_word_is_reshaped(each):
    assert lost_words(EACH % each) == []
