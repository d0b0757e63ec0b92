"""Writes llguidance's Lark for tool calls, part by part as their family's row describes them.

llguidance's lexer is greedy and does not back up, so free text and the marker that ends it are
always one terminal.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from pannier.chat.output import text_grammars
from pannier.chat.output.kinds import Schema, branches
from pannier.chat.output.schemas import directive
from pannier.chat.output.syntax import Calls, Envelope, Filler, Maybe, Name, Object, Part, PythonList, Tagged
from pannier.errors import InvalidRequestError

SPACE = r"/[ \n]{1,4}/?"
TEXT_GRAMMAR = "x-lark"  # a keyword of our own, for the text of a custom tool

_ANYTHING = "/(?s:.*)/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"
_LARGEST = 8_000_000  # characters: references can make a small schema expand without bound
_LONGEST_WATCHED = 256
_DEEPEST = 5  # below this, Gemma's notation gives way to JSON, which also ends a recursive schema
_WORD = re.compile(r"[\w-]+")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(markers: Iterable[str]) -> str:
    """Return the terminal for any text that contains none of the markers."""
    return " & ".join([_ANYTHING, *(f"~({_ANYTHING} {literal(marker)} {_ANYTHING})" for marker in markers)])


class Rules:
    """A grammar in the making. Methods return an expression, and add the rules that it names."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0

    def rule(self, *alternatives: str) -> str:
        return self._name("r", " | ".join(alternative.strip() or '""' for alternative in alternatives))

    def terminal(self, expression: str) -> str:
        return self._name("T", expression)

    def _name(self, prefix: str, expression: str) -> str:
        self._written += len(expression)
        if self._written > _LARGEST:
            raise InvalidRequestError(f"the schemas expand to a grammar of over {_LARGEST:,} characters; simplify them")
        return self._names.setdefault((prefix, expression), f"{prefix}{len(self._names)}")

    def lark(self, start: str) -> str:
        lines = (f"{name}{'[lazy]' * (prefix == 'lazy')}: {body}" for (prefix, body), name in self._names.items())
        return "\n".join([f"start: {start}", *lines])

    def calls(self, syntax: Calls, tools: Mapping[str, Schema], parallel: bool) -> str:
        """One call, or with `parallel` one or more."""
        before = f"{literal(syntax.before)} {SPACE}" if syntax.before else ""
        if syntax.address:
            before = f"{self.rule(*(literal(syntax.address.format(name)) for name in tools))} {before}"
        return f"{before} {self.calls_from(syntax.parts, syntax, tools, parallel)}"

    def calls_from(self, rest: Sequence[Part], syntax: Calls, tools: Mapping[str, Schema], parallel: bool) -> str:
        """The rest of the first call, and all that may follow it."""
        parallel = parallel and syntax.parallel
        repeats = parallel and not any(map(_is_list, syntax.parts))
        more = f"({SPACE} {self._call(syntax.parts, tools, parallel)})*" if repeats else ""
        after = f"{SPACE} {literal(syntax.after)}" if syntax.after else ""
        return self.rule(f"{self._call(rest, tools, parallel)} {more} {after}")

    def _call(self, parts: Sequence[Part], tools: Mapping[str, Schema], parallel: bool) -> str:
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
        if isinstance(part, PythonList) and not part.bracketed:
            return rf'{call} ("\n" {call})*' if parallel else call
        more = f'("," {SPACE} {call})*' if parallel else ""
        return f'"[" {SPACE} {call} {more} {SPACE} "]"'

    def json(self, schema: Schema, root: Schema) -> str:
        if TEXT_GRAMMAR in schema:
            text = text_grammars.embedded(schema[TEXT_GRAMMAR], _ANYTHING, '"', in_json=True)
            return self.rule(f'"\\"" {text}') if text else self.json({"type": "string"}, root)
        if TEXT_GRAMMAR in (argument := _as_object(schema.get("properties", {}).get("input"))):
            return self.rule(rf'"{{\"input\": " {self.json(argument, root)} "}}"')
        return self.rule(directive(schema, root))

    def _envelope(self, syntax: Envelope, name: str, parameters: Schema) -> str:
        head = f'{{"{syntax.name_key}": {json.dumps(name, ensure_ascii=False)}, "{syntax.arguments_key}": '
        return f'{literal(head)} {self.json(parameters, parameters)} "}}"'

    def _python_call(self, name: str, parameters: Schema) -> str:
        def pair(key: str, schema: Schema) -> str:
            return f'{key} "=" {self.json(schema, parameters)}'

        shapes = [self._fields(shape, _bare, pair, '", "') for shape in branches(parameters, parameters)]
        return f'{literal(name + "(")} {self.rule(*shapes)} ")"'

    def _fields(
        self, shape: Schema, spell: Callable[[str], str], pair: Callable[[str, Schema], str], comma: str
    ) -> str:
        """An object's properties in their order, each present if required; or any keys, if it lists none."""
        required = shape.get("required", [])
        others = shape.get("additionalProperties", True)
        properties = shape.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if not properties and others is not False:
            item = self.rule(pair(_ANY_KEY, _as_object(others)))
            return f"({item} ({comma} {item})*)?"
        items = [
            (self.rule(pair(spell(key), _as_object(schema))), key in required)
            for key, schema in properties.items()
            if schema is not False
        ]
        if not items:
            return ""
        some, _, optional = self._in_order(items, comma)
        return f"{some}?" if optional else some

    def _in_order(self, items: Sequence[tuple[str, bool]], comma: str) -> tuple[str, str, bool]:
        """Rules for at least one of the items and for any after an earlier one, and whether all are optional.

        They are split in halves, since each rule within another is a level of recursion in llguidance.
        """
        if len(items) == 1:
            item, required = items[0]
            return item, self.rule(f"({comma} {item}){'' if required else '?'}"), not required
        some, later, optional = self._in_order(items[: len(items) // 2], comma)
        some_more, later_more, more_optional = self._in_order(items[len(items) // 2 :], comma)
        first = self.rule(f"{some} {later_more}", *([some_more] if optional else []))
        return first, self.rule(f"{later} {later_more}"), optional and more_optional

    def _tagged(self, syntax: Tagged, parameters: Schema) -> str:
        def pair(key: str, schema: Schema) -> str:
            value = self.rule(
                *(self._tagged_value(syntax, one, schema, parameters) for one in branches(schema, parameters))
            )
            return f"{literal(syntax.key_open)} {key} {literal(syntax.key_close)} {value} {literal(syntax.gap)}"

        shapes = [self._fields(shape, literal, pair, "") for shape in branches(parameters, parameters)]
        return f"{self.rule(*shapes)} {literal(syntax.end)}"

    def _tagged_value(self, syntax: Tagged, option: Schema, schema: Schema, root: Schema) -> str:
        labels = dict(syntax.labels)
        kind = option.get("type", "string")
        opening = literal(labels.get(kind, labels.get("", "")) + syntax.value_open + syntax.padding)
        closing = syntax.padding + syntax.value_close
        if kind != "string":
            return f"{opening} {self._branch(option, schema, root)} {literal(closing)}"
        forbidden = (syntax.value_close, *(slip.lstrip() for slip in syntax.slips))  # the padding may supply a newline
        return f"{opening} {self._raw_string(option, closing, forbidden)}"

    def _branch(self, option: Schema, schema: Schema, root: Schema) -> str:
        """JSON for one of a schema's branches. A branch is only an outline of it, so both must hold."""
        return self.json(schema if option is schema else {"allOf": [schema, option]}, root)

    def _raw_string(self, schema: Schema, closing: str, forbidden: Sequence[str]) -> str:
        if TEXT_GRAMMAR in schema and (
            whole := text_grammars.embedded(schema[TEXT_GRAMMAR], without(forbidden), closing, in_json=False)
        ):
            return self.rule(whole)
        # llguidance runs out of fuel if it must count far while it watches for markers, so such a string
        # just ends at its first `closing`.
        repeats = re.findall(r"(\d{1,9})[,}]", schema.get("pattern", ""))
        long = max(schema.get("minLength", 0), schema.get("maxLength", 0), *map(int, repeats)) > _LONGEST_WATCHED
        conditions = [f"~({literal(closing)} {_ANYTHING})" if long else without(forbidden)]
        if "enum" in schema:
            conditions.append(" | ".join(literal(value) or '""' for value in schema["enum"] if isinstance(value, str)))
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if "pattern" in schema:
            conditions.append(_search(schema["pattern"]))
        text = self.terminal(" & ".join(f"({condition})" for condition in conditions))
        return self._name("lazy" if long else "T", f"{text} {literal(closing)}")

    def _quoted_value(self, schema: Schema, root: Schema, quote: str, depth: int) -> str:
        """A value in Gemma's notation; or in JSON, which the parser reads too, where its schema needs that."""

        def inner(child: Schema) -> str:
            return self._quoted_value(child, root, quote, depth + 1)

        def one(option: Schema) -> str:
            kind = option.get("type", "string") if depth < _DEEPEST else None
            if kind == "string" and "format" not in option:
                return f"{literal(quote)} {self._raw_string(option, quote, [quote])}"
            if kind == "array" and set(option) == {"type", "items"} and isinstance(option["items"], dict):
                item = inner(option["items"])
                return f'"[" ({item} ("," {item})*)? "]"'
            if kind == "object" and option.get("properties") and set(option) <= _PLAIN_OBJECT:
                ordered = option | {"properties": dict(sorted(option["properties"].items()))}  # as Gemma was taught
                fields = self._fields(ordered, _bare, lambda key, child: f'{key} ":" {inner(child)}', '","')
                return f'"{{" {fields} "}}"'
            return self._branch(option, schema, root)

        return self.rule(*map(one, branches(schema, root)))


def _fixed(part: Part) -> str:
    match part:
        case Maybe():
            return literal(part.text) + ("?" if part.text and not part.forced else "")
        case Filler():
            return regex(part.written + re.escape(part.end))
    assert isinstance(part, str)
    return literal(part)


def _is_list(part: Part) -> bool:
    return isinstance(part, PythonList) or (isinstance(part, Envelope) and part.listed)


def _bare(key: str) -> str:
    return literal(key if _WORD.fullmatch(key) else json.dumps(key, ensure_ascii=False))


def _as_object(schema: Schema | bool) -> Schema:
    return schema if isinstance(schema, dict) else {}


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _search(pattern: str) -> str:
    """Return the terminal for text in which a schema's pattern is found: it is not anchored unless it says so."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
    body = pattern[0 if start else 1 : None if end else -1].replace("$|^", "|")
    return regex(f"{start}(?:{body}){end}")
