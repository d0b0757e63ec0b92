import asyncio
import threading

import pytest
from msgspec.structs import replace

from pannier.chat import budget, conversation, rendering
from pannier.chat.request import Message
from pannier.chat.templates.choosing import builtin
from pannier.chat.templates.interface import Conversation
from pannier.chat.templates.jinja import JinjaTemplate
from pannier.errors import InvalidRequestError
from tests.support.conversations import ANSWER, CALL, CALLING, QUESTION, RESULT, SYSTEM, THANKS, WEATHER

EACH = "{%% for m in messages %%}%s{%% endfor %%}"


def template(source):
    return JinjaTemplate(source, "<s>", "</s>")


def render(source, *messages, **fields):
    def work():
        return template(source).render(Conversation(messages or (QUESTION,), **fields))

    return asyncio.run(budget.run(work))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
        ("{{ {'b': '<ø>', 'a': 1} | tojson }}", '{"b": "<ø>", "a": 1}'),
        ("{{ '<' + ('1' | safe) }}", "<1"),
        ("{{ ('[1]' | from_json)[0] }}", "1"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% for n, m in [(1, 2), (3, 4)] %}{{ n }}{{ loop.length }}{% break %}{% endfor %}", "12"),
        (
            "{{ '-'.join(['a', 'b']).replace('-', '+') * 2 }} {{ '%02d' % 7 }} {{ '{}!'.format(2 ** 3) }}",
            "a+ba+b 07 8!",
        ),
        ("{{ '%*s' % (2, 'a') }}{{ '{:>{}}'.format('b', 2) }}{{ '7'.zfill(2) }}{{ 'c' | center(3) }}", " a b07 c "),
        ("{{ [1, 2, 3] | batch(2) | list }}{{ '<' | e }}", "[[1, 2], [3]]&lt;"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_helpers_behave_as_in_the_training_of_models(source, expected):
    assert render(source) == expected


def test_template_changes_only_its_own_copies():
    source = "{% do tools[0].function.parameters.required.append('x') %}{{ messages[0].tool_calls[0].function"

    assert render(source + ".arguments.hours.pop() }}", CALLING, tools=(WEATHER,)) == "18"
    assert (WEATHER.parameters["required"], CALL.arguments["hours"]) == (["city"], [6, 18])


DOUBLING = "{%% set n = namespace(v=%s) %%}{%% for _ in range(60) %%}{%% set n.v = %s %%}{%% endfor %%}{{ n.v }}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% if %}", "line 1"),
        ("{{ raise_exception('No thanks') }}", "refuses these messages: No thanks"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**8 }}", "more than"),
        ("{{ 9 ** 99999 }}", "bits"),
        ("{{ 'x'.ljust(10**8) }}", "more than"),
        ("{{ 'x' | center(10**8) }}", "more than"),
        ("{{ '%*s' % (10**8, 'x') }}", "more than"),
        ("{{ '{:>{}{}}'.format('x', 9999, 9999) }}", "more than"),
        ("{{ '{0.__class__.__mro__}'.format(1) }}", "unsafe"),
        ("{{ '%99999999s' % 'x' }}", "more than"),
        ("{{ '{:>{}}'.format('x', 10**8) }}", "more than"),
        ("{{ ('x' * 9999).replace('x', 'y' * 9999) }}", "more than"),
        ("{{ range(9999) | join('x' * 9999) }}", "more than"),
        ("{% set x = 'x' * 9999 %}{% set y %}{% for _ in range(9999) %}{{ x }}{% endfor %}{% endset %}", "more than"),
        (DOUBLING % ("'x'", "n.v ~ n.v"), "more than"),
        (DOUBLING % ("'x'", "n.v + n.v"), "more than"),
        (DOUBLING % ("'x' * 9999", "[n.v, n.v]"), "more than"),
    ],
)
def test_faulty_template_is_stopped_with_a_reason(source, message, monkeypatch):
    if message == "did not finish":
        monkeypatch.setattr(budget, "TIME_LIMIT_S", 0.1)

    with pytest.raises(InvalidRequestError, match=message):
        render(source)


def test_only_large_or_slow_work_leaves_the_event_loop():
    def slow():
        while threading.current_thread() is threading.main_thread():
            budget.check_time()
        return threading.current_thread()

    assert asyncio.run(budget.run(threading.current_thread, 100)) is threading.main_thread()
    assert asyncio.run(budget.run(threading.current_thread, 10**6)) is not threading.main_thread()
    assert asyncio.run(budget.run(slow, 100)) is not threading.main_thread()


def test_template_without_a_system_role_gets_the_text_from_the_user():
    strict = "{{ raise_exception('alternate') if (m.role == 'user') != loop.index is odd }}[{{ m.content }}]"

    assert render(EACH % strict, SYSTEM, QUESTION) == "[Be brief.\n\nRain in Tromsø?]"


def test_late_system_message_is_not_lost_on_a_template_that_skips_it():
    source = EACH % "{% if m.role != 'system' or loop.first %}[{{ m.role }} {{ m.content }}]{% endif %}"

    text = render(source, SYSTEM, Message("system", "Be kind."), ANSWER, Message("system", "Hurry."))

    assert text == "[system Be brief.\n\nBe kind.][assistant It is mild.][user Hurry.]"


def test_calls_take_the_form_that_the_template_insists_on():
    call = "{{ raise_exception('id') if c.id | length != 9 }}{{ c.id }} {{ c.function.name + c.function.arguments }}"
    source = EACH % ("{% for c in m.tool_calls %}" + call + "{% endfor %}{{ m.content }} {{ m.tool_call_id }}")

    words = render(source, CALLING, RESULT).split()

    assert words[0] == words[-1]
    assert words[1:3] == ['get_weather{"city":', '"Bergen",']


def test_tools_go_in_the_system_message_where_the_template_does_not_list_them():
    text = render(EACH % "[{{ m.role }} {{ m.content }}]", SYSTEM, QUESTION, tools=(WEATHER,))

    assert text.startswith("[system Be brief.\n\n## Tools")
    assert '"description": "A city"' in text


def test_template_that_wants_parts_gets_images_in_place_without_its_own_marker():
    part = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
    source = EACH % ("User:{{ '' if m.content[0].type == 'image' else ' ' }}" + part)
    messages, files = conversation.lift_media([Message("user", "a <image> [img] b", images=(b"1", b"2"))])

    parts, _ = rendering.parts(rendering.Rendered(render(source, *messages)), files)

    assert parts == ["User:", b"2", "a <image> ", b"1", " b"]


def qwen_draft(*messages, **fields):
    chat = Conversation(messages, think=True, **fields)
    return rendering.render(template(builtin("qwen3.5").text), chat, with_marks=True)


def test_final_assistant_message_is_left_open_with_its_trailing_space():
    draft = qwen_draft(QUESTION, replace(ANSWER, content="It is "))

    assert draft.continuing
    assert draft.text.endswith("assistant\n<think>\n\n</think>\n\nIt is ")


def test_marks_fall_after_the_system_prompt_and_where_the_next_turn_parts():
    draft = qwen_draft(SYSTEM, QUESTION)
    after_system, before_answer = (draft.text[:mark] for mark in draft.marks)

    assert after_system == "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user"
    assert before_answer.endswith("Tromsø?<|im_end|>\n<|im_start|>assistant")
    assert qwen_draft(SYSTEM, QUESTION, ANSWER, THANKS).text.startswith(before_answer)


def test_tool_loop_is_marked_for_its_next_round_and_for_the_next_question():
    loop = (QUESTION, CALLING, RESULT)
    draft = qwen_draft(*loop, tools=(WEATHER,))
    _, before_thinking, at_end = (draft.text[:mark] for mark in draft.marks)

    assert at_end == draft.text.rstrip()
    assert qwen_draft(*loop, CALLING, RESULT, tools=(WEATHER,)).text.startswith(at_end)
    assert qwen_draft(*loop, ANSWER, THANKS, tools=(WEATHER,)).text.startswith(before_thinking)


@pytest.mark.parametrize(
    ("sign", "expected"),
    [
        ("<|tool_call|>", '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'),
        ("<|tool_call_start|>", "<|tool_call_start|>[get_weather(city='Oslo')]<|tool_call_end|>"),
        ("", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'),
    ],
)
def test_template_that_shows_only_content_gets_earlier_calls_as_the_model_writes_them(sign, expected):
    calling = replace(CALLING, content="", thinking="", tool_calls=(replace(CALL, arguments={"city": "Oslo"}),))

    text = render(f"{{# {sign} #}}" + EACH % "{{ m.content }}\n", QUESTION, calling, RESULT)

    assert text.splitlines() == [QUESTION.content, expected, RESULT.content]


def test_system_text_that_a_template_puts_in_the_last_question_is_kept_after_a_result():
    source = EACH % (
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{% if m.role != 'system' %}{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endif %}"
    )

    for messages in (SYSTEM, QUESTION), (SYSTEM, QUESTION, CALLING, RESULT):
        assert render(source, *messages).count(SYSTEM.content) == 1
