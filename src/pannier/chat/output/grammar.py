"""Turns a request's schema, `tool_choice` and thinking switch into what the engine enforces."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from pannier.chat.output.kinds import Schema
from pannier.chat.output.rules import SPACE, TEXT_GRAMMAR, Rules, literal, regex, without
from pannier.chat.output.schemas import Prepared, compile_error, outline, prepare
from pannier.chat.output.syntax import Calls, Format, Thinking
from pannier.chat.output.validation import Checks
from pannier.chat.request import TextGrammar, Tool, ToolChoice
from pannier.errors import InvalidRequestError

_LARGEST_SCHEMAS = 1_000_000  # characters of JSON
_FREE = ToolChoice()
_NO_CHECKS = Checks()


@dataclass(frozen=True)
class Constraint:
    opening: str = ""  # to append to the prompt
    grammar: str | None = None
    thinking_end: str | None = None
    checks: Checks = _NO_CHECKS  # for the finished answer


def constrain(
    format: Format,
    prompt: str,
    *,
    tools: Sequence[Tool] = (),
    choice: ToolChoice = _FREE,
    schema: Schema | None = None,
    think: bool = False,
    budget: int | None = None,
    continuing: bool = False,
) -> Constraint:
    """Say how to hold the answer to the request. Blocks while a grammar that is new to it compiles.

    `continuing` says that the prompt ends inside the answer, where no thinking may be opened.
    """
    tags = None if continuing else format.thinking
    thinks = tags is not None and think and not tags.is_closed(prompt)
    tools = _offered(format, tools, choice)
    grammar, checks = None, _NO_CHECKS
    if needs_grammar(schema, tools, choice):
        schemas = msgspec.json.encode([schema, [msgspec.structs.replace(tool, description="") for tool in tools]])
        grammar, checks = _grammar(format, schemas, choice, thinks)
    if tags and not think:
        return Constraint(_closing(tags, prompt), grammar, checks=checks)
    if tags and thinks and (grammar or budget is not None):
        return Constraint("" if tags.is_open(prompt) else tags.open, grammar, tags.close, checks)
    return Constraint(grammar=grammar, checks=checks)


def needs_grammar(schema: Schema | None, tools: Sequence[Tool], choice: ToolChoice) -> bool:
    return schema is not None or any(tool.strict or choice != _FREE for tool in tools)


def _offered(format: Format, tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    if choice.mode != "required":
        return tools if format.calls else ()
    if not tools:
        raise InvalidRequestError("tool_choice asks for a tool call, but the request has no tools; add them")
    if not format.calls:
        raise InvalidRequestError("the model's template shows no known way to call tools; choose another model")
    named = [tool for tool in tools if choice.name in (None, tool.name)]
    if not named:
        known = ", ".join(tool.name for tool in tools)
        raise InvalidRequestError(f'tool_choice names "{choice.name}", which is not a tool here; choose from: {known}')
    return named


def _closing(tags: Thinking, prompt: str) -> str:
    """Return what ends the thinking before it starts, for a template that has not seen to that."""
    if tags.is_open(prompt):
        return tags.close + tags.then
    return "" if tags.switched or tags.is_closed(prompt) else tags.open + tags.close + tags.then


@lru_cache(maxsize=64)
def _grammar(format: Format, schemas: bytes, choice: ToolChoice, thinks: bool) -> tuple[str, Checks]:
    if len(schemas) > _LARGEST_SCHEMAS:
        raise InvalidRequestError(
            f"the schemas have {len(schemas):,} characters, and at most {_LARGEST_SCHEMAS:,} can be enforced; "
            "send fewer or smaller ones"
        )
    rules = Rules()
    lead = (literal(format.thinking.then) or SPACE) if thinks and format.thinking else ""
    schema, tools = msgspec.json.decode(schemas, type=tuple[Schema | None, list[Tool]])
    tools = [] if choice.mode == "none" else tools
    document = None if schema is None else prepare(schema, "the schema")
    arguments = {tool.name: _arguments(tool, exact=tool.strict or choice.mode == "required") for tool in tools}
    texts = {tool.name: _lark(tool.name, tool.grammar) for tool in tools if tool.grammar}
    enforced = {name: prepared.enforced for name, prepared in arguments.items()}
    for name, text in texts.items():
        enforced[name]["properties"]["input"][TEXT_GRAMMAR] = text
    answers = _answers(rules, format, document.enforced if document else None, enforced, choice)
    lark = rules.lark(f"{lead} {rules.rule(*answers)}")
    if problem := compile_error(lark):
        raise InvalidRequestError(f"the tools' parameters cannot be compiled: {problem}; simplify them")
    checked = {name: one.checked for name, one in arguments.items() if one.checked}
    return lark, Checks(document.checked if document else None, checked, texts)


def _lark(name: str, grammar: TextGrammar) -> str:
    lark = grammar.definition if grammar.syntax == "lark" else f"start: {regex(grammar.definition)}"
    if problem := compile_error(lark):
        raise InvalidRequestError(f'the grammar of tool "{name}" cannot be compiled: {problem}; correct it')
    return lark


def _answers(
    rules: Rules, format: Format, schema: Schema | None, tools: dict[str, Schema], choice: ToolChoice
) -> list[str]:
    """Return the alternatives that may follow the thinking."""
    answers = []
    if schema is not None and choice.mode != "required":
        answers.append(f"{literal(format.answer_open)} {rules.json(schema, schema)}")
    if format.calls and tools:
        if schema is None and choice.mode == "auto":
            answers.append(_text_and_calls(rules, format.calls, tools, choice.parallel))
        else:
            answers.append(rules.calls(format.calls, tools, choice.parallel))
    elif format.calls and schema is None:
        answers.append(rules.terminal(without(_call_markers(format, format.calls))))
    return answers


def _arguments(tool: Tool, *, exact: bool) -> Prepared:
    """`exact` arguments are always checked, since a model can write a call where no grammar runs: in its thinking."""
    name, parameters = tool.name, tool.parameters
    if exact and not re.search("object|dict", str(parameters.get("type") or "object"), re.IGNORECASE):
        raise InvalidRequestError(f'the parameters of tool "{name}" must have the type "object"; wrap them in one')
    if not parameters.get("properties") and set(parameters) <= {"type", "properties"}:
        return Prepared({"type": "object", "properties": {}, "additionalProperties": False}, None)
    parameters, subject = parameters | {"type": "object"}, f'the schema of tool "{name}"'
    if exact:
        return prepare(parameters, subject, always_checked=True)
    with suppress(InvalidRequestError):
        return Prepared(prepare(parameters, subject).enforced, None)
    with suppress(InvalidRequestError):
        return Prepared(prepare(outline(parameters, subject), subject).enforced, None)
    return Prepared({"type": "object"}, None)


def _call_markers(format: Format, syntax: Calls) -> list[str]:
    """Return the markers that begin calls and nothing else."""
    others = (*format.framing, format.thinking.open if format.thinking else "")
    return [marker for marker in syntax.triggers if not any(other.startswith(marker) for other in others)]


def _text_and_calls(rules: Rules, syntax: Calls, tools: dict[str, Schema], parallel: bool) -> str:
    """Any text, up to a call's marker if there is one; from there on, only calls."""
    anchor = syntax.parts[syntax.anchor]
    if not isinstance(anchor, str):
        text = rules.terminal(rf"({without(syntax.triggers)}) & ~/\s*[{{\[](?s:.*)/")
        return rules.rule(text, rules.calls(syntax, tools, parallel))
    marker = anchor.strip()
    text = rules.terminal(without([marker]))
    rest = (anchor.partition(marker)[2], *syntax.parts[syntax.anchor + 1 :])
    marked = rules.terminal(f"{text} {literal(marker)}")
    return rules.rule(text, f"{marked} {rules.calls_from(rest, syntax, tools, parallel)}")
