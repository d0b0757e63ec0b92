import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.chat.output.families import FAMILIES
from pannier.chat.output.formats import PLAIN
from pannier.chat.output.parser import Parser
from pannier.chat.output.values import parse_value
from pannier.chat.request import Delta, Tool
from tests.support.output import CALL, CALLS, WEATHER, Parsed, family_format, parse

HERMES = family_format("hermes")
QWEN = family_format("qwen-xml")
UNFRAMED = [name for name, family in FAMILIES.items() if not family.framing]

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def qwen_call(value):
    return f"<tool_call>\n<function=set>\n<parameter=value>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("family", FAMILIES)
def test_family_reads_thinking_and_then_its_call(family):
    format = family_format(family)
    text = f"{format.thinking.open}\nHm.\n{format.thinking.close}{format.thinking.then}\n\n{CALLS[family]}"

    assert parse(format, text, [WEATHER]) == parse(format, list(text), [WEATHER]) == Parsed("Hm.", "", (CALL,))


@pytest.mark.parametrize("family", UNFRAMED)
def test_call_cut_anywhere_is_either_whole_or_all_text(family):
    for length in range(len(CALLS[family])):
        text = CALLS[family][:length]
        answer = parse(family_format(family), text, [WEATHER])

        assert answer.calls == (CALL,) or answer == Parsed(content=text)


@pytest.mark.parametrize("family", UNFRAMED)
def test_call_of_a_tool_that_was_not_offered_is_text(family):
    for tools in ([], [Tool("weath")], [Tool("weather2")]):
        assert parse(family_format(family), CALLS[family], tools) == Parsed(content=CALLS[family])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(list(FAMILIES)), st.randoms(use_true_random=True))
def test_shuffled_markup_parses_the_same_wherever_it_is_split_and_is_never_lost(family, random):
    format = family_format(family)
    call = CALLS[family]
    fragments = [call, call[: random.randrange(len(call))], call[random.randrange(len(call)) :], "a", " ", "\n", '"']
    fragments += [format.thinking.open, format.thinking.close, *format.framing]
    text = "".join(random.choices(fragments, k=random.randint(1, 6)))

    answer = parse(format, text, [WEATHER])

    assert parse(format, list(text), [WEATHER]) == answer
    if not answer.calls and not format.framing and not text.lstrip().startswith(format.thinking.open):
        assert answer == Parsed(content=text)


def test_plain_text_is_passed_on_at_once_and_unchanged():
    for parser in (Parser(PLAIN), Parser(HERMES)):
        for piece in (" One", " <", "tool_call>", "\n", "<think>", " "):
            assert parser.feed(piece) == [Delta(content=piece)]
        assert parser.finish() == []


def test_only_what_may_begin_a_marker_is_held_back():
    parser = Parser(HERMES, [WEATHER])

    assert parser.feed("1 <to") == [Delta(content="1")]
    assert parser.feed("p> 2") == [Delta(content=" <top> 2")]


def test_call_is_sent_before_the_answer_ends():
    assert Parser(HERMES, [WEATHER]).feed(CALLS["hermes"])[0].tool_calls


def test_prompt_may_have_opened_the_thinking():
    parser = Parser(HERMES, prompt="assistant\n<think>\n")

    assert parser.feed("Hm.") == [Delta(thinking="Hm.")]
    assert parser.thinking
    assert parser.feed("\n</think>\n\nYes.") == [Delta(content="Yes.")]
    assert not parser.thinking


def test_call_inside_thinking_counts_only_if_the_answer_ends_on_it():
    call = CALLS["hermes"]

    assert parse(HERMES, f"<think>So {call}</think>No.", [WEATHER]) == Parsed(f"So {call}", "No.")
    assert parse(HERMES, f"<think>So {call} or", [WEATHER]) == Parsed(f"So {call} or")
    assert parse(HERMES, f"<think>So {call}", [WEATHER]) == Parsed("So", "", (CALL,))


def test_good_call_after_a_malformed_one_is_found():
    bad = '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'

    assert parse(HERMES, f"{bad}\n{CALLS['hermes']}", [WEATHER]) == Parsed("", bad, (CALL,))


def test_call_without_a_marker_counts_only_at_the_start():
    text = f"Like this: {CALLS['llama-3']}"

    assert parse(family_format("llama-3"), text, [WEATHER]) == Parsed(content=text)


def test_markers_inside_a_structured_answer_are_left_alone():
    document = json.dumps({"text": "<|end|> to=functions.weather<|message|>{}"})
    text = f"<|channel|>final<|message|>{document}"

    assert parse(family_format("harmony"), list(text), [WEATHER], structured=True) == Parsed(content=document)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, " null\n", " null\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "12.0", 12),
        ({"type": "integer"}, "a dozen", "a dozen"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/properties/value"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "Oslo", "Oslo"),
    ],
)
def test_raw_argument_is_typed_by_the_schema(schema, text, value):
    tool = Tool("set", parameters={"properties": {"value": schema}, "$defs": {"Code": {"type": "string"}}})

    assert repr(parse(QWEN, qwen_call(text), [tool]).calls) == repr((("set", {"value": value}),))


@pytest.mark.parametrize(
    "envelope",
    [
        '{"name": "weather", "arguments": {"city": "Oslo", "days": "3"}}',
        r'{"name": "weather", "arguments": "{\"city\": \"Oslo\", \"days\": 3}"}',
        '{"name": "weather", "city": "Oslo", "days": 3}',
        "{'name': 'weather', 'arguments': {'city': 'Oslo', 'days': 3,}}",
    ],
)
def test_common_slips_in_json_are_understood(envelope):
    assert parse(HERMES, f"<tool_call>{envelope}", [WEATHER]) == Parsed(calls=(CALL,))


@pytest.mark.parametrize("value", ["NaN", "Infinity", "1e999", r'"\ud83d"', "[" * 5000 + "]" * 5000, "9" * 5000])
def test_value_that_could_not_be_sent_on_as_json_leaves_the_call_as_text(value):
    text = f'<tool_call>{{"name": "weather", "arguments": {{"days": {value}}}}}</tool_call>'

    assert parse(HERMES, text, [WEATHER]) == Parsed(content=text)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(JSON_VALUES)
def test_json_and_python_literals_are_read_exactly(value):
    for text in (json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1), repr(value)):
        assert repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize(
    ("format", "start", "piece"),
    [
        (HERMES, "", "word "),
        (HERMES, "", "\n"),
        (HERMES, "", "<tool_call>"),
        (HERMES, "<think><tool_call>", "word "),
        (HERMES, '<tool_call>{"name": "', 'a\\" '),
        (HERMES, "<tool_call>[", "1, "),
        (QWEN, "<function=weather><parameter=city>", "</parameter> "),
    ],
)
def test_work_grows_in_step_with_the_output(format, start, piece):
    def work(count):
        """Count calls, and the characters that the stream carries over from piece to piece."""
        parser, total = Parser(format, [WEATHER]), 0

        def tally(*_):
            nonlocal total
            total += 1

        parser.feed(start)
        sys.setprofile(tally)
        try:
            for _ in range(count):
                parser.feed(piece)
                total += len(parser._stream._text)
            parser.finish()
        finally:
            sys.setprofile(None)
        return total

    assert work(1000) < 2.1 * work(500)


def test_marked_list_with_no_calls_is_markup_and_a_bare_one_is_content():
    assert parse(family_format("smollm2"), "<tool_call>[]</tool_call>", [WEATHER]) == Parsed()
    assert parse(family_format("mistral-v3"), "None fits.[TOOL_CALLS][]", [WEATHER]) == Parsed(content="None fits.")
    assert parse(family_format("llama-4"), "[]", [WEATHER]) == Parsed(content="[]")
