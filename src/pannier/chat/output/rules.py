"""Writes llguidance's Lark for tool calls, part by part as their family's row describes them.

llguidance's lexer is greedy and does not back up, so free text and the marker that ends it are
always one terminal.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pannier.chat.output.kinds import Schema, branches
from pannier.chat.output.schemas import directive
from pannier.chat.output.syntax import Calls, Envelope, Filler, Maybe, Name, Object, Part, PythonList, Tagged

SPACE = r"/[ \n]{1,4}/?"

_ANYTHING = "/(?s:.*)/"
_DEEPEST = 6  # below this, Gemma's notation gives way to JSON, which also ends a recursive schema
_WORD = re.compile(r"[\w-]+")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(markers: Iterable[str]) -> str:
    """Return the terminal for any text that contains none of the markers."""
    return " & ".join([_ANYTHING, *(f"~({_ANYTHING} {literal(marker)} {_ANYTHING})" for marker in markers)])


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


class Rules:
    """A grammar in the making. Methods return an expression, and add the rules that it names."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, *alternatives: str) -> str:
        return self._name("r", " | ".join(alternative.strip() or '""' for alternative in alternatives))

    def terminal(self, expression: str) -> str:
        return self._name("T", expression)

    def _name(self, prefix: str, expression: str) -> str:
        return self._names.setdefault((prefix, expression), f"{prefix}{len(self._names)}")

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def calls(self, syntax: Calls, tools: Mapping[str, Schema], parallel: bool) -> str:
        """One call, or with `parallel` one or more."""
        parallel = parallel and syntax.parallel
        call = self.call(syntax.parts, tools, parallel)
        more = f"({SPACE} {call})*" if parallel and not any(map(_is_list, syntax.parts)) else ""
        before = f"{literal(syntax.before)} {SPACE}" if syntax.before else ""
        after = f"{SPACE} {literal(syntax.after)}" if syntax.after else ""
        return self.rule(f"{before} {call} {more} {after}")

    def call(self, parts: Sequence[Part], tools: Mapping[str, Schema], parallel: bool) -> str:
        if not any(isinstance(part, Name) for part in parts):
            return self.rule(" ".join(self._unnamed(part, tools, parallel) for part in parts))
        return self.rule(*(" ".join(self._named(part, name, tools[name]) for part in parts) for name in tools))

    def _named(self, part: Part, name: str, parameters: Schema) -> str:
        match part:
            case Name():
                return literal(name)
            case Object(quote=quote) if quote:
                return self._quoted_value(parameters, parameters, quote, depth=0)
            case Object():
                return self.json(parameters, parameters)
            case Tagged():
                return self._tagged(part, parameters)
        return _fixed(part)

    def _unnamed(self, part: Part, tools: Mapping[str, Schema], parallel: bool) -> str:
        match part:
            case Envelope():
                call = self.rule(*(self._envelope(part, name, tools[name]) for name in tools))
            case PythonList():
                call = self.rule(*(self._python_call(name, tools[name]) for name in tools))
            case _:
                return _fixed(part)
        if not _is_list(part):
            return call
        more = f'("," {SPACE} {call})*' if parallel else ""
        return f'"[" {SPACE} {call} {more} {SPACE} "]"'

    def json(self, schema: Schema, root: Schema) -> str:
        return self.rule(directive(schema, root))

    def _envelope(self, syntax: Envelope, name: str, parameters: Schema) -> str:
        head = f'{{"{syntax.name_key}": {json.dumps(name, ensure_ascii=False)}, "{syntax.arguments_key}": '
        return f'{literal(head)} {self.json(parameters, parameters)} "}}"'

    def _python_call(self, name: str, parameters: Schema) -> str:
        def pair(key: str, schema: Any) -> str:
            return f"{literal(_key(key) + '=')} {self._json_value(schema, parameters)}"

        shapes = [self._fields(shape, pair, '", "') for shape in branches(parameters, parameters)]
        return f'{literal(name + "(")} {self.rule(*shapes)} ")"'

    def _json_value(self, schema: Any, root: Schema) -> str:
        return self.json(schema if isinstance(schema, dict) else {}, root)

    def _fields(self, shape: Schema, pair: Callable[[str, Any], str], comma: str) -> str:
        """An object's properties in their order, each present if required."""
        required = shape.get("required", [])
        properties = shape.get("properties", {})
        properties = properties | {key: shape.get("additionalProperties") for key in required if key not in properties}
        first = later = ""  # what follows if no property was written yet, and if one was
        for key, schema in reversed(properties.items()):
            if schema is False:
                continue
            item = self.rule(pair(key, schema))
            first = self.rule(f"{item} {later}", *([] if key in required else [first]))
            later = self.rule(f"({comma} {item}){'' if key in required else '?'} {later}")
        return first

    def _tagged(self, syntax: Tagged, parameters: Schema) -> str:
        def pair(key: str, schema: Any) -> str:
            values = [self._tagged_value(syntax, option, parameters) for option in branches(schema, parameters)]
            return f"{literal(syntax.key_open + key + syntax.key_close)} {self.rule(*values)} {literal(syntax.gap)}"

        shapes = [self._fields(shape, pair, "") for shape in branches(parameters, parameters)]
        return f"{self.rule(*shapes)} {literal(syntax.end)}"

    def _tagged_value(self, syntax: Tagged, schema: Schema, root: Schema) -> str:
        labels = dict(syntax.labels)
        kind = schema.get("type", "string")
        opening = literal(labels.get(kind, labels.get("", "")) + syntax.value_open + syntax.padding)
        closing = syntax.padding + syntax.value_close
        if kind != "string":
            return f"{opening} {self.json(schema, root)} {literal(closing)}"
        # The padding's newline could also complete a slip.
        forbidden = (syntax.value_close, *(slip.lstrip() for slip in syntax.slips))
        return f"{opening} {self._raw_string(schema, closing, forbidden)}"

    def _raw_string(self, schema: Schema, closing: str, forbidden: Sequence[str]) -> str:
        conditions = [without(forbidden)]
        if "enum" in schema:
            conditions.append(" | ".join(literal(value) or '""' for value in schema["enum"] if isinstance(value, str)))
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if "pattern" in schema:
            pattern = schema["pattern"]
            conditions.append(_regex(pattern.removeprefix("^").removesuffix("$")))
        text = self.terminal(" & ".join(f"({condition})" for condition in conditions))
        return self.terminal(f"{text} {literal(closing)}")

    def _quoted_value(self, schema: Any, root: Schema, quote: str, depth: int) -> str:
        """A value in Gemma's notation; or as JSON, which the parser reads too, where only that holds it to its schema."""

        def inner(child: Any) -> str:
            return self._quoted_value(child, root, quote, depth + 1)

        def one(option: Schema) -> str:
            kind = option.get("type") if depth < _DEEPEST else None
            if kind == "string" and "format" not in option:
                return f"{literal(quote)} {self._raw_string(option, quote, [quote])}"
            if kind == "array" and set(option) == {"type", "items"} and isinstance(option["items"], dict):
                item = inner(option["items"])
                return f'"[" ({item} ("," {item})*)? "]"'
            if kind == "object" and "properties" in option and set(option) <= _PLAIN_OBJECT:
                fields = self._fields(option, lambda key, child: f"{literal(_key(key) + ':')} {inner(child)}", '","')
                return f'"{{" {fields} "}}"'
            return self.json(option, root)

        return self.rule(*map(one, branches(schema, root)))


def _fixed(part: Part) -> str:
    match part:
        case Maybe():
            return literal(part.text) if part.written else ""
        case Filler():
            return _regex(part.written + re.escape(part.end))
    assert isinstance(part, str)
    return literal(part)


def _is_list(part: Part) -> bool:
    return isinstance(part, PythonList) or (isinstance(part, Envelope) and part.listed)


def _key(key: str) -> str:
    return key if _WORD.fullmatch(key) else json.dumps(key, ensure_ascii=False)
