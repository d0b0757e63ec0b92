import json
import random

import jsonschema
import pytest
from msgspec.structs import replace

from pannier.chat.output.families import FAMILIES
from pannier.chat.output.formats import PLAIN
from pannier.chat.output.grammar import Constraint, constrain
from pannier.chat.output.syntax import Format, Thinking
from pannier.chat.request import Tool, ToolChoice
from pannier.errors import InvalidRequestError
from tests.support.output import CALLS, WEATHER, accepts, family_format, parse, walk

REQUIRED = ToolChoice("required")
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
PLACE = {"type": "object", "properties": {"name": {"type": "string"}, "floor": SMALL}, "required": ["name"]}
TOOLS = (
    Tool("now"),
    Tool("now_in", parameters={"type": "object", "additionalProperties": {"type": "boolean"}}),
    Tool(
        "book.trip",
        parameters={
            "type": "object",
            "$defs": {"Place": PLACE},
            "properties": {
                "note": {"type": "string", "description": "Anything"},
                "to": {"$ref": "#/$defs/Place"},
                "via": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
                "class": {"enum": ["first", "1", 2]},
                "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
                "short name": {"type": "string", "minLength": 1, "maxLength": 3},
                "nights": {"anyOf": [SMALL, {"type": "null"}]},
                "paid": {"type": ["boolean", "null"]},
            },
            "required": ["to", "nights"],
        },
    ),
)
SCHEMAS = {tool.name: tool.parameters for tool in TOOLS}
EXITS = (
    *('"', "}", "]", '<|"|>', "</parameter>", "\n</parameter>", "</arg_value>", "<|close|>argument<|sep|>"),
    *("<escape>", "</atem:parameter>"),
    *("</｜DSML｜parameter>", "</｜DSML｜ parameter>", "<tool_call>", "<|end|>", "=", ">", "<", ":"),
)
HERMES = family_format("hermes")
TAGS = Thinking("<think>", "</think>")
HARMONY, KIMI = FAMILIES["harmony"].thinking, FAMILIES["kimi-k3"].thinking
HARMONY_PROMPT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"


def grammar(format, **request):
    return constrain(format, "", continuing=True, **request).grammar


def answers(format, count, **request):
    """Yield what the parser makes of random answers that the constraint allows."""
    constraint = constrain(format, "", **request)
    thought = f"Hm.{constraint.thinking_end}" if constraint.thinking_end else ""
    generator = random.Random(0)
    texts = [text for _ in range(count) if (text := walk(constraint.grammar, generator, EXITS)) is not None]
    assert len(texts) > count // 2
    for text in texts:
        structured = request.get("schema") is not None
        yield parse(format, thought + text, request.get("tools", ()), constraint.opening, structured)


@pytest.mark.parametrize("family", FAMILIES)
def test_grammar_accepts_its_familys_call_and_no_other_answer(family):
    lark = grammar(family_format(family), tools=[WEATHER], choice=REQUIRED)

    assert accepts(lark, CALLS[family])
    assert not accepts(lark, CALLS[family].replace("weather", "climate"))
    assert not accepts(lark, CALLS[family].replace("3", "true"))
    assert not accepts(lark, "It is sunny.")
    assert not accepts(lark, "")


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_required_grammar_allows_is_valid_calls(family, think):
    for answer in answers(family_format(family), 6, tools=TOOLS, choice=REQUIRED, think=think):
        assert (answer.thinking, answer.content) == ("Hm." if think else "", "")
        assert answer.calls
        for name, arguments in answer.calls:
            jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_named_tool_without_parallel_calls_is_called_once(family):
    choice = ToolChoice("required", "now", parallel=False)

    for answer in answers(family_format(family), 5, tools=TOOLS, choice=choice):
        assert answer.calls == (("now", {}),)


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_without_parallel_calls_allows_text_or_one_call(family):
    lark = grammar(family_format(family), tools=[WEATHER], choice=ToolChoice(parallel=False))

    assert accepts(lark, "It is sunny.")
    assert accepts(lark, CALLS[family])
    assert not accepts(lark, CALLS[family] * 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_auto_allows_text_or_calls_that_fit(family):
    lark = grammar(family_format(family), tools=[replace(WEATHER, strict=True)])

    assert accepts(lark, "It is sunny.")
    assert accepts(lark, CALLS[family])
    assert not accepts(lark, CALLS[family].replace("days", "weeks"))


def test_strict_auto_allows_several_calls_after_text():
    lark = grammar(HERMES, tools=[replace(WEATHER, strict=True)])

    assert accepts(lark, "\n".join(["Let me see.", CALLS["hermes"], CALLS["hermes"]]))


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if not family.calls.brackets])
def test_choice_of_none_forbids_the_calls_markers(family):
    lark = grammar(family_format(family), tools=[WEATHER], choice=ToolChoice("none"))

    assert accepts(lark, "It is sunny.")
    assert not accepts(lark, CALLS[family])


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_schema_with_tools_gives_a_document_or_calls(family, think):
    kinds = set()
    for answer in answers(family_format(family), 16, tools=TOOLS[:1], schema=PLACE, think=think):
        assert bool(answer.calls) != bool(answer.content)
        kinds.add(bool(answer.calls))
        if answer.content:
            jsonschema.validate(json.loads(answer.content), PLACE)

    assert kinds == {True, False}


def test_free_request_has_no_constraint():
    assert constrain(HERMES, "", tools=TOOLS, think=True) == Constraint()


@pytest.mark.parametrize(
    ("tags", "prompt", "request_", "opening", "thinking_end"),
    [
        (TAGS, "assistant\n", {"think": True, "schema": {}}, "<think>", "</think>"),
        (TAGS, "assistant\n<think>\n", {"think": True, "schema": {}}, "", "</think>"),
        (TAGS, "assistant\n", {"think": True, "budget": 0}, "<think>", "</think>"),
        (TAGS, "<think></think>\n", {"think": True, "schema": {}}, "", None),
        (TAGS, "assistant\nThe", {"think": True, "schema": {}, "continuing": True}, "", None),
        (TAGS, "assistant\n<think>\n", {"think": False}, "</think>", None),
        (TAGS, "assistant\n", {"think": False}, "<think></think>", None),
        (Thinking("<think>", "</think>", switched=True), "assistant\n", {"think": False}, "", None),
        (HARMONY, HARMONY_PROMPT, {"think": True, "schema": {}}, "<|channel|>analysis<|message|>", "<|end|>"),
        (HARMONY, HARMONY_PROMPT, {"think": False}, "<|channel|>analysis<|message|><|end|><|start|>assistant", None),
        (KIMI, 'role="assistant"<|sep|><|open|>response<|sep|>', {"think": False}, "", None),
        (None, "assistant\n", {"think": True, "budget": 5}, "", None),
    ],
)
def test_thinking_is_opened_or_closed_only_where_needed(tags, prompt, request_, opening, thinking_end):
    constraint = constrain(Format(tags), prompt, **request_)

    assert (constraint.opening, constraint.thinking_end) == (opening, thinking_end)


def test_whitespace_in_a_document_is_bounded():
    lark = grammar(PLAIN, schema={"type": "object"})
    document = {"a": [{"b": [1, 2]}]}

    for indent in (None, 2, 4, "\t"):
        assert accepts(lark, json.dumps(document, indent=indent))
    assert not accepts(lark, "{" + " " * 40 + "}")
    assert not accepts(lark, "{" + "\n" * 3 + "}")
    assert not accepts(lark, "{}\n")


def test_listed_properties_are_the_only_ones_unless_the_schema_says_otherwise():
    document = '{"name": "a", "more": 1}'

    assert not accepts(grammar(PLAIN, schema=PLACE), document)
    assert accepts(grammar(PLAIN, schema=PLACE | {"additionalProperties": True}), document)
    assert accepts(grammar(PLAIN, schema={"allOf": [PLACE, {"required": ["more"]}]}), document)


def test_schema_cannot_switch_its_own_checks_off():
    old = {"$schema": "http://json-schema.org/draft-04/schema#", "x-guidance": {"lenient": True}, "const": 1}

    assert accepts(grammar(PLAIN, schema=old), "1")
    assert not accepts(grammar(PLAIN, schema=old), "2")


def test_pattern_of_a_raw_string_is_searched_for():
    tool = Tool("open", parameters={"properties": {"url": {"type": "string", "pattern": "^https://"}}})
    lark = grammar(family_format("glm-4.7"), tools=[tool], choice=REQUIRED)
    call = "<tool_call>open<arg_key>url</arg_key><arg_value>{}</arg_value></tool_call>"

    assert accepts(lark, call.format("https://example.com"))
    assert not accepts(lark, call.format("see https://example.com"))


@pytest.mark.parametrize(
    ("family", "bounds"), [("qwen-xml", {"minLength": 1, "maxLength": 3000}), ("gemma4", {"pattern": "^.{1,3000}$"})]
)
def test_raw_string_may_have_a_large_bound(family, bounds):
    city = {"type": "string", **bounds}
    tool = Tool("weather", parameters={"properties": {"city": city, "days": SMALL}})
    lark = grammar(family_format(family), tools=[tool], choice=REQUIRED)

    for length, fits in ((0, False), (1, True), (3000, True), (3001, False)):
        assert accepts(lark, CALLS[family].replace("Oslo", "a" * length)) == fits


def test_tool_may_have_hundreds_of_optional_parameters():
    properties = {f"p{number:03}": {"type": "integer"} for number in range(510)}
    tool = Tool("set", parameters={"properties": properties, "required": ["p300"]})
    lark = grammar(family_format("lfm2"), tools=[tool], choice=REQUIRED)
    arguments = ("p300=1", "p007=1, p300=2, p509=3", "p007=1", "p300=1, p007=2")

    fits = [accepts(lark, f"<|tool_call_start|>[set({some})]<|tool_call_end|>") for some in arguments]

    assert fits == [True, True, False, False]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "text"}, "at #/properties/a: Invalid type: text"),
        ({"items": {"type": "string", "pattern": "(x"}}, "faulty at #/properties/a/items/pattern"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "at #/properties/a: Unsatisfiable"),
        ({"$ref": "https://schemas.invalid/a.json"}, "which is not a part of it"),
        ({"$ref": "#/$defs/Gone"}, "refers at #/properties/a to #/$defs/Gone"),
        (nested(200), "nested more than 100 levels"),
        ({"anyOf": [{}] * 5000}, "more than 5,000 parts"),
        ({"const": "a" * 1_000_000}, "at most 1,000,000 can be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_schema_is_refused_with_the_place(part, message):
    with pytest.raises(InvalidRequestError) as refusal:
        grammar(PLAIN, schema={"type": "object", "properties": {"a": part}, "required": ["a"]})

    assert message in str(refusal.value)


def test_chain_of_references_too_long_for_the_compilers_stack_is_refused():
    links = {f"d{index}": {"items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(2400)}

    with pytest.raises(InvalidRequestError, match="could nest"):
        grammar(PLAIN, schema={"$ref": "#/$defs/d0", "$defs": links | {"d2400": {}}})


def test_recursive_tool_schema_compiles_for_gemma():
    tree = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
    lark = grammar(family_format("gemma4"), tools=[Tool("plant", parameters=tree)], choice=REQUIRED)

    assert accepts(lark, "<|tool_call>call:plant{children:[{children:[]},{}]}<tool_call|>")


def test_faulty_tool_schema_is_refused_only_when_exact_arguments_are_asked_for():
    tools = [Tool("tag", parameters={"properties": {"tags": {"type": "text"}}})]
    call = '<tool_call>\n{"name": "tag", "arguments": {"tags": []}}\n</tool_call>'

    assert accepts(grammar(HERMES, tools=tools, choice=ToolChoice(parallel=False)), call)
    for choice, strict in ((REQUIRED, False), (ToolChoice(), True)):
        with pytest.raises(InvalidRequestError, match='tool "tag" cannot be compiled at #/properties/tags'):
            grammar(HERMES, tools=[replace(tools[0], strict=strict)], choice=choice)


@pytest.mark.parametrize(
    ("format", "tools", "choice", "message"),
    [
        (HERMES, (), REQUIRED, "has no tools"),
        (HERMES, TOOLS, ToolChoice("required", "later"), "choose from: now, now_in, book.trip"),
        (PLAIN, TOOLS, REQUIRED, "no known way to call tools"),
        (HERMES, [Tool("add", parameters={"type": "array"})], REQUIRED, 'must have the type "object"'),
    ],
)
def test_impossible_tool_choice_is_refused(format, tools, choice, message):
    with pytest.raises(InvalidRequestError, match=message):
        grammar(format, tools=tools, choice=choice)
