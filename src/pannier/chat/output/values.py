"""Reads a value written as JSON, as a Python literal or in Gemma's notation. Models mix them freely."""

import ast
import json
import math
import re
from collections.abc import Callable
from typing import Any

from pannier.chat.output.stream import MalformedError, Reader, Stream, complete

_DEEPEST = 64
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:=,(){}\[\]<"'\n]*""")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPE = re.compile(r"""(\\[\\'"abfnrtvxuU\n])|\\""")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def parse_value(text: str) -> Any:
    """Return the value that is the whole of the text."""
    stream = Stream(text.strip(), ended=True)
    value = complete(read_value(stream))
    if complete(stream.peek()):
        raise MalformedError
    return value


def read_value(stream: Stream, quote: str = "", depth: int = 0) -> Reader[Any]:
    if depth > _DEEPEST:
        raise MalformedError
    yield from stream.span()
    if (yield from stream.take("{")):
        return dict((yield from read_items(stream, lambda: read_pair(stream, ":", quote, depth + 1), "}")))
    if (yield from stream.take("[")):
        return (yield from read_items(stream, lambda: read_value(stream, quote, depth + 1), "]"))
    string = yield from _read_string(stream, quote)
    return string if string is not None else _scalar((yield from stream.span(_WORD)))


def read_pair(stream: Stream, sign: str, quote: str = "", depth: int = 0) -> Reader[tuple[str, Any]]:
    key = yield from _read_string(stream, quote)
    if key is None:
        key = (yield from stream.span(_BARE_KEY)).strip()
    yield from stream.expect(sign)
    return key, (yield from read_value(stream, quote, depth))


def read_items[T](stream: Stream, read_item: Callable[[], Reader[T]], close: str) -> Reader[list[T]]:
    """Read items with commas between them, and the bracket that closes them."""
    items: list[T] = []
    while True:
        yield from stream.span()
        if (yield from stream.take(close)):
            return items
        items.append((yield from read_item()))
        yield from stream.span()
        if not (yield from stream.take(",")):
            yield from stream.expect(close)
            return items


def _read_string(stream: Stream, quote: str) -> Reader[str | None]:
    if quote and (yield from stream.take(quote)):
        return (yield from stream.through(quote))
    mark = yield from stream.peek()
    if mark not in _UNESCAPED:
        return None
    stream.skip(1)
    pieces = []
    while True:
        pieces.append((yield from stream.span(_UNESCAPED[mark])))
        if (yield from stream.sees(mark)):
            stream.skip(1)
            return _unescape("".join(pieces), mark)
        escaped = yield from stream.peek(1)
        if not escaped:
            raise MalformedError
        pieces.append("\\" + escaped)
        stream.skip(2)


def _unescape(body: str, mark: str) -> str:
    try:
        try:
            string: str = json.loads(f'"{body}"', strict=False)
        except ValueError:
            # As in Python, an unknown escape keeps its backslash: models write `\d` in patterns.
            body = _ESCAPE.sub(lambda escape: escape[1] or "\\\\", body)
            string = ast.literal_eval(f"{mark * 3}{body}{mark * 3}")
        string.encode()  # half of a surrogate pair could not be sent on
    except (ValueError, SyntaxError) as error:
        raise MalformedError from error
    return string


def _scalar(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        number = json.loads(word)
    except ValueError as error:
        raise MalformedError from error
    if isinstance(number, float) and not math.isfinite(number):
        raise MalformedError
    return number
