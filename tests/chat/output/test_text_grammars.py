"""A custom tool's grammar holds its text, in every family's way of writing a string."""

import json
import random

import pytest

from pannier.chat.output.families import FAMILIES
from pannier.chat.output.grammar import constrain
from pannier.chat.request import TextGrammar, Tool, ToolCall, ToolChoice
from pannier.errors import InvalidAnswerError, InvalidRequestError
from tests.support.output import accepts, family_format, parse, walk

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
ONE_CALL = ToolChoice("required", parallel=False)
EDITS = TextGrammar(
    r"""// Lines of any text, as in a patch.
    ?start: "BEGIN" LF file+ "END" LF?
    file: "edit " name LF change+ -> edit
    name: /(.+)/
    change: ("+" | "-") /(.*)/ LF
    %import common.LF
    """
)
EDIT = 'BEGIN\nedit a/é.html\n-\tprint("<b>\\n</b>")\n+\nEND\n'
SUMS = TextGrammar(
    """start: sum
    sum: term (("+" | "<") term)*
    term: INT | "(" sum ")"
    %import common (INT, WS)
    %ignore WS"""
)


def tool(grammar):
    return Tool("weather", parameters=PARAMETERS, strict=True, grammar=grammar)


def written(family, text):
    """A call with this text, spelled without the help of the code under test."""
    quoted, padded = json.dumps(text, ensure_ascii=False), f"<parameter=input>\n{text}\n</parameter>"
    return {
        "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {{"input": {quoted}}}}}\n</tool_call>',
        "llama-4": f"[weather(input={quoted})]",
        "qwen-xml": f"<tool_call>\n<function=weather>\n{padded}\n</function>\n</tool_call>",
        "glm-4.7": f"<tool_call>weather<arg_key>input</arg_key><arg_value>{text}</arg_value></tool_call>",
        "gemma4": f'<|tool_call>call:weather{{input:<|"|>{text}<|"|>}}<tool_call|>',
    }[family]


@pytest.mark.parametrize("family", ["hermes", "llama-4", "qwen-xml", "glm-4.7", "gemma4"])
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDITS, EDIT, EDIT.replace("\n+", "\n*")),
        (SUMS, "1 + ((2 <\n30))", "1 + (2"),
        (TextGrammar(r'^(?P<day>\d{1,2})\s+"\p{L}[^,/]*$', "regex"), '7\t"May <b>\\', '7 "May, 2027'),
        (TextGrammar('start: "say"i (" ".."~")+ "\\\\"'), 'SAY "hi"\\', "say\n\\"),
    ],
    ids=["lines", "recursive", "regex", "range"],
)
def test_grammar_holds_the_text_of_a_call_that_the_model_chooses_to_make(family, grammar, good, bad):
    constraint = constrain(family_format(family), "", tools=[tool(grammar)], continuing=True)

    assert accepts(constraint.grammar, "No call.")
    assert accepts(constraint.grammar, written(family, good))
    assert not accepts(constraint.grammar, written(family, bad))
    assert parse(family_format(family), written(family, good), [tool(grammar)]).calls == (("weather", {"input": good}),)
    constraint.checks.check_call(ToolCall("weather", {"input": good}))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_under_the_grammar_pass_the_check(family):
    tools = [tool(TextGrammar(r'start: (/[a"\\<]{1,3}/ "\n")~1..3 "."'))]
    constraint = constrain(family_format(family), "", tools=tools, choice=ONE_CALL, continuing=True)

    ((name, arguments),) = parse(family_format(family), walk(constraint.grammar, random.Random(0)), tools).calls

    assert arguments["input"].endswith("\n.")
    constraint.checks.check_call(ToolCall(name, arguments))


def test_grammar_that_cannot_stand_inside_a_call_is_still_checked():
    tools = [tool(TextGrammar('start: "x=" value\nvalue: %json {"type": "integer"}'))]
    constraint = constrain(family_format("hermes"), "", tools=tools, choice=ONE_CALL, continuing=True)

    assert accepts(constraint.grammar, written("hermes", "x=12"))
    constraint.checks.check_call(ToolCall("weather", {"input": "x=12"}))
    for text, place in (("x=ten", "at 'ten'"), ("x=", "by ending early")):
        with pytest.raises(InvalidAnswerError, match=f"leaves the tool's grammar {place}"):
            constraint.checks.check_call(ToolCall("weather", {"input": text}))


@pytest.mark.parametrize("grammar", [TextGrammar("start: missing"), TextGrammar("(a", "regex")])
def test_faulty_grammar_is_refused(grammar):
    with pytest.raises(InvalidRequestError, match='the grammar of tool "weather" cannot be compiled'):
        constrain(family_format("hermes"), "", tools=[tool(grammar)])
