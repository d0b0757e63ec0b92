"""Reads tool calls, part by part as their family's row describes them."""

import re
from collections.abc import Mapping
from typing import Any

from pannier.chat.output.kinds import Schema, typed
from pannier.chat.output.stream import MalformedError, Reader, Stream
from pannier.chat.output.syntax import Calls, Envelope, Filler, Maybe, Name, Object, PythonList, Tagged
from pannier.chat.output.values import parse_value, read_items, read_pair, read_value
from pannier.chat.request import ToolCall

Tools = Mapping[str, Schema]  # parameters by name, the longest name first

_LONGEST_FILLER = 200
_NAME_CHARACTER = re.compile(r"[\w.-]")


def read_calls(stream: Stream, syntax: Calls, tools: Tools) -> Reader[list[ToolCall]]:
    """Read one call, or those that share a list, which may be empty. Raises MalformedError."""
    calls: list[ToolCall] = []
    name = ""
    for part in (Maybe(syntax.before), *syntax.parts, Maybe(syntax.after)):
        match part:
            case str():
                yield from stream.expect(part)
            case Maybe():
                yield from stream.take(part.text)
            case Filler():
                yield from _read_short(stream, part.end)
            case Name():
                name = yield from _read_name(stream, tools)
            case Object():
                calls.append(_call(name, (yield from read_value(stream, part.quote)), tools))
            case Tagged():
                calls.append(ToolCall(name, (yield from _read_tagged(stream, part, tools[name]))))
            case Envelope():
                calls += yield from _read_envelopes(stream, part, tools)
            case PythonList(bracketed=False):
                while not calls or not (yield from stream.measure("<")):
                    calls.append((yield from _read_python_call(stream, tools)))
            case PythonList():
                yield from stream.expect("[")
                calls += yield from read_items(stream, lambda: _read_python_call(stream, tools), "]")
    if not calls and not syntax.is_marked:
        raise MalformedError
    return calls


def _call(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    if isinstance(arguments, str):
        arguments = parse_value(arguments)
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise MalformedError
    for key, value in arguments.items():
        if isinstance(value, str):
            arguments[key] = typed(value, key, tools[name], quoted=True)
    return ToolCall(name, arguments)


def _read_name(stream: Stream, tools: Tools) -> Reader[str]:
    yield from stream.span()
    for name in tools:
        if (yield from stream.sees(name)) and not _NAME_CHARACTER.match((yield from stream.peek(len(name)))):
            stream.skip(len(name))
            return name
    raise MalformedError


def _read_short(stream: Stream, end: str) -> Reader[str]:
    """Return the few characters before a marker, and consume both."""
    text = ""
    while not (yield from stream.sees(end, len(text))):
        character = yield from stream.peek(len(text))
        if not character or len(text) > _LONGEST_FILLER:
            raise MalformedError
        text += character
    stream.skip(len(text) + len(end))
    return text


def _read_python_call(stream: Stream, tools: Tools) -> Reader[ToolCall]:
    name = yield from _read_name(stream, tools)
    yield from stream.expect("(")
    return _call(name, dict((yield from read_items(stream, lambda: read_pair(stream, "="), ")"))), tools)


def _read_envelopes(stream: Stream, syntax: Envelope, tools: Tools) -> Reader[list[ToolCall]]:
    calls: list[ToolCall] = []
    while True:
        value = yield from read_value(stream)
        calls += [_unwrap(item, syntax, tools) for item in (value if isinstance(value, list) else [value])]
        for another in ('{ "', ', { "', '; { "'):
            if (yield from stream.measure(another)):
                yield from stream.take(another.partition("{")[0])
                break
        else:
            return calls


def _unwrap(envelope: Any, syntax: Envelope, tools: Tools) -> ToolCall:
    if not isinstance(envelope, dict):
        raise MalformedError
    name = envelope.pop(syntax.name_key, None)
    for key in (syntax.arguments_key, "arguments", "parameters"):
        if key in envelope:
            return _call(name, envelope[key] or {}, tools)
    return _call(name, envelope, tools)


def _read_tagged(stream: Stream, syntax: Tagged, parameters: Schema) -> Reader[dict[str, Any]]:
    arguments = {}
    while not (yield from stream.take(syntax.end)):
        yield from stream.expect(syntax.key_open)
        key = (yield from _read_short(stream, syntax.key_close)).strip()
        label = yield from _read_short(stream, syntax.value_open)
        text = yield from _read_raw(stream, syntax)
        arguments[key] = typed(text, key, parameters, quoted=("string", label) in syntax.labels)
    return arguments


def _read_raw(stream: Stream, syntax: Tagged) -> Reader[str]:
    """Read a value that nothing escapes: its closing tag counts only where the call can go on from it."""
    pieces: list[str] = []
    while marker := (yield from stream.until((syntax.value_close, *syntax.slips), pieces.append)):
        if marker != syntax.value_close:
            return "".join(pieces).removeprefix(syntax.padding)
        stream.skip(len(marker))
        if (yield from stream.measure(syntax.key_open)) or (yield from stream.measure(syntax.end)):
            return "".join(pieces).removeprefix(syntax.padding).removesuffix(syntax.padding)
        pieces.append(marker)
    raise MalformedError
