"""Turns a request's schema, `tool_choice` and thinking switch into what the engine enforces."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from pannier.chat.output.kinds import Schema
from pannier.chat.output.rules import SPACE, Rules, literal, without
from pannier.chat.output.schemas import Prepared, compile_error, outline, prepare
from pannier.chat.output.syntax import Calls, Format, Thinking
from pannier.chat.output.validation import Checks
from pannier.chat.request import Tool, ToolChoice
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
    if schema is not None or (tools and choice != _FREE):
        schemas = json.dumps([schema, {tool.name: tool.parameters for tool in tools}])
        grammar, checks = _grammar(format, schemas, choice, thinks)
    if tags and not think:
        return Constraint(_closing(tags, prompt), grammar, checks=checks)
    if tags and thinks and (grammar or budget is not None):
        return Constraint("" if tags.is_open(prompt) else tags.open, grammar, tags.close, checks)
    return Constraint(grammar=grammar, checks=checks)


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
def _grammar(format: Format, schemas: str, choice: ToolChoice, thinks: bool) -> tuple[str, Checks]:
    if len(schemas) > _LARGEST_SCHEMAS:
        raise InvalidRequestError(
            f"the schemas have {len(schemas):,} characters, and at most {_LARGEST_SCHEMAS:,} can be enforced; "
            "send fewer or smaller ones"
        )
    rules = Rules()
    lead = (literal(format.thinking.then) or SPACE) if thinks and format.thinking else ""
    schema, tools = json.loads(schemas)
    document = None if schema is None else prepare(schema, "the schema")
    arguments = {} if choice.mode == "none" else {name: _arguments(name, tools[name], choice) for name in tools}
    enforced = {name: prepared.enforced for name, prepared in arguments.items()}
    answers = _answers(rules, format, document.enforced if document else None, enforced, choice)
    lark = rules.lark(f"{lead} {rules.rule(*answers)}")
    if problem := compile_error(lark):
        raise InvalidRequestError(f"the tools' parameters cannot be compiled: {problem}; simplify them")
    checked = {name: one.checked for name, one in arguments.items() if one.checked and _is_exact(choice)}
    return lark, Checks(document.checked if document else None, checked)


def _is_exact(choice: ToolChoice) -> bool:
    """Tell whether the request asks for arguments that fit their schema."""
    return choice.mode == "required" or choice.strict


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


def _arguments(name: str, parameters: Schema, choice: ToolChoice) -> Prepared:
    if str(parameters.get("type") or "object").lower() not in ("object", "dict") and _is_exact(choice):
        raise InvalidRequestError(f'the parameters of tool "{name}" must have the type "object"; wrap them in one')
    if not parameters.get("properties") and set(parameters) <= {"type", "properties"}:
        return Prepared({"type": "object", "properties": {}, "additionalProperties": False}, None)
    parameters, subject = parameters | {"type": "object"}, f'the schema of tool "{name}"'
    try:
        return prepare(parameters, subject)
    except InvalidRequestError:
        if _is_exact(choice):
            raise
    with suppress(InvalidRequestError):
        return prepare(outline(parameters, subject), subject)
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
