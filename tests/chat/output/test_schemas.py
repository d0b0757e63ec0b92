"""Schemas as clients write them: what the grammar holds, and what is left to the validator."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from msgspec.structs import replace

from pannier.chat.output.formats import PLAIN
from pannier.chat.output.grammar import constrain
from pannier.chat.request import Tool, ToolCall
from pannier.errors import InvalidAnswerError
from tests.support.output import WEATHER, accepts, family_format

ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text("utf-8"))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    age: int = 0


def verdict(schema, value):
    """Who stops the value: the grammar, the rule that the validator names, or nobody."""
    constraint, text = constrain(PLAIN, "", schema=schema), json.dumps(value, ensure_ascii=False)
    if not accepts(constraint.grammar, text):
        return "grammar"
    try:
        constraint.checks.check_document(text)
    except InvalidAnswerError as error:
        return str(error).split('"')[1]
    return None


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "stopper"),
    [
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog", "age": 2}, {}, "grammar"),
        (set[str], ["a", "b"], ["a", "a"], "uniqueItems"),
        (set[Literal["a", "b"]], ["b", "a"], ["a", "a"], "grammar"),
        (Decimal, "-1.50", [], "grammar"),
        (Path, "a/b", 1, "grammar"),
        (pydantic.UUID4, "7b1f0c52-3f0e-4c7a-9a55-0d5f3c1b2a90", "7b1f", "grammar"),
        (pydantic.SecretStr, "a", None, "grammar"),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, "grammar"),
        (dict[Annotated[str, pydantic.Field(max_length=1)], int], {"a": 1}, {"ab": 1}, "maxLength"),
        (tuple[int, str], [1, "a"], [1], "grammar"),
        (Annotated[float, pydantic.Field(ge=0, le=1e308)], 1.5, -1, "grammar"),
    ],
)
def test_pydantics_schemas_hold(annotation, good, bad, stopper):
    schema = pydantic.create_model("Holder", x=annotation).model_json_schema()

    assert [verdict(schema, {"x": value}) for value in (good, bad)] == [None, stopper]


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_hold(name):
    schema, good, bad = ZOD[name]

    assert verdict(schema, {"x": good}) is None
    assert verdict(schema, {"x": bad}) is not None


TWO = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "stopper"),
    [
        ({"type": "STRING", "maxlength": 1, "format": "colour", "enum": None}, "red", 1, "grammar"),
        ({"items": {"type": "int", "nullable": True}}, [1, None], ["a"], "grammar"),
        ({"properties": {"a": {"required": True}}}, {"a": 1}, {}, "grammar"),
        ({"items": {"$ref": "#/parts/n"}, "parts": {"n": {"const": 1}}}, [1], [2], "grammar"),
        ({"items": {"$ref": "#n"}, "$defs": {"a": {"$anchor": "n", "const": 1}}}, [1], [2], "grammar"),
        ({"pattern": "^(?!0)[0-9]+$"}, "10", "01", "grammar"),
        ({"pattern": r"^(?=.*\d)[\w-\.\_]+$"}, "a1", "ab", "grammar"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*\Z"}, "-1.50", "-.", "grammar"),
        ({"pattern": "^(?=a)a|b"}, "b", "c", "grammar"),
        ({"pattern": r"^(\w)\1\b"}, "aa", "ab", "pattern"),
        ({"pattern": r"^(?=(a+)+$)\1b|c"}, "c", "a" * 50 + "!b", "pattern"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1, "oneOf"),
        (TWO | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}, "grammar"),
        (TWO | {"minProperties": 1}, {"b": 1}, {}, "minProperties"),
        (TWO | {"dependencies": {"a": ["c"]}}, {"a": 1, "c": 1}, {"a": 1}, "dependentRequired"),
        (TWO | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"b": 1}, {"a": 1}, "required"),
        (TWO | {"not": {"required": ["a"]}}, {"b": 1}, {"a": 1}, "grammar"),
        ({"enum": [1, 2], "not": {"const": 2}}, 1, 2, "grammar"),
        ({"not": {"type": "string"}}, 1, "a", "not"),
        ({"contains": {"const": 1}}, [2, 1], [2], "contains"),
    ],
)
def test_other_forms_and_rules_hold(schema, good, bad, stopper):
    assert [verdict(schema, value) for value in (good, bad)] == [None, stopper]


def test_calls_are_checked_only_for_the_tools_whose_exact_arguments_are_asked_for():
    tags = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    faulty = Tool("faulty", parameters={"properties": {"a": {"$ref": "#/nowhere"}}})
    tools = [Tool("loose", parameters=tags), Tool("strict", parameters=tags, strict=True), faulty]
    checks = constrain(family_format("qwen-xml"), "", tools=tools).checks

    checks.check_call(ToolCall("loose", {"tags": [1, 1]}))
    with pytest.raises(InvalidAnswerError, match=r'call of "strict".*"uniqueItems" at #/tags'):
        checks.check_call(ToolCall("strict", {"tags": [1, 1]}))


def test_strict_call_is_checked_against_rules_that_the_grammar_holds_too():
    checks = constrain(family_format("hermes"), "", tools=[replace(WEATHER, strict=True)]).checks

    with pytest.raises(InvalidAnswerError, match='"required"'):
        checks.check_call(ToolCall("weather", {}))  # as it may come out of an unclosed thought
