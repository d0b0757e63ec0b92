"""Turns a JSON request body into a typed value, as leniently as Ollama does and within stated limits."""

import codecs
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import inspect

from pannier.api import mistakes
from pannier.errors import InvalidRequestError

Tidy = Callable[[Any], Any]

MAX_BYTES = 128 * 2**20
MAX_VALUES = 2_000_000  # a decoded value takes far more memory than its text
MAX_DEPTH = 100

_EMPTIES: tuple[Any, ...] = ("", [], {})
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")

encode = msgspec.json.Encoder().encode


def parse[T](body: bytes, kind: type[T]) -> T:
    """Decode a body. In a struct, names match in any case, and a number or a boolean may come in a string.

    Null means absent. So does an empty value of the wrong type: PHP and Lua have one form for `[]` and `{}`.
    """
    if not body:
        raise InvalidRequestError("missing request body")
    return convert(decode(body.removeprefix(codecs.BOM_UTF8), "the request body", stray_end=True), kind)


def convert[T](value: Any, kind: type[T]) -> T:
    """The same for JSON that is already decoded."""
    try:
        return msgspec.convert(_tidy_for(kind)(value), kind, strict=False)  # type: ignore[arg-type]
    except msgspec.ValidationError as error:
        raise InvalidRequestError(mistakes.describe(str(error), inspect.type_info(kind))) from None


def decode(text: bytes, what: str, *, stray_end: bool = False) -> Any:
    """Decode JSON of any shape that came from a client. `stray_end` passes over text after it that has no field."""
    _check_shape(text, what)
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, UnicodeDecodeError:
        text = _mended(text)
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        trailing = _TRAILING.search(str(error)) if stray_end else None
        if trailing and b":" not in text[(end := int(trailing[1]) - 1) :]:
            return msgspec.json.decode(text[:end])
        raise InvalidRequestError(f"{what} is not valid JSON ({error}); check its quotes and brackets") from None


def _mended(text: bytes) -> bytes:
    """With U+FFFD for bytes that are not UTF-8, and for each half of a character that JavaScript has cut in two."""
    text = text.decode(errors="replace").encode().replace(b"\\\\", b"\xff")  # UTF-8 never has that byte
    return _LONE_SURROGATE.sub(rb"\\ufffd", text).replace(b"\xff", b"\\\\")


def _check_shape(text: bytes, what: str) -> None:
    """Count values and depth on the bytes, before anything is built from them."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (values := unescaped.count(b'"') // 2) <= MAX_VALUES:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        steps = outside_strings.translate(_STEPS, _NOT_BRACKETS)
        values = outside_strings.count(b",") + len(steps) // 2
    if values > MAX_VALUES:
        raise InvalidRequestError(f"{what} has more than {MAX_VALUES:,} JSON values; send less at once")
    if (depth := max(accumulate(memoryview(steps).cast("b")), default=0)) > MAX_DEPTH:
        raise InvalidRequestError(f"{what} is nested {depth} deep but the limit is {MAX_DEPTH}; flatten it")


@cache
def _tidy_for(kind: Any) -> Tidy:
    return _tidy(inspect.type_info(kind)) or (lambda value: value)


def _tidy(kind: inspect.Type) -> Tidy | None:
    """Build what drops nulls and lowers names in the structs of a type. None if it holds no struct."""
    if isinstance(kind, inspect.Metadata):
        return _tidy(kind.type)
    if isinstance(kind, inspect.StructType):
        inner = {field.encode_name: tidy for field in kind.fields if (tidy := _tidy(field.type))}
        absent = {field.encode_name: _unfit_empties(field.type) for field in msgspec.structs.fields(kind.cls)}
        return lambda value: _tidy_fields(value, inner, absent) if isinstance(value, dict) else value
    if isinstance(kind, inspect.CollectionType) and (each := _tidy(kind.item_type)):
        keeps_nulls = not isinstance(kind.item_type, inspect.StructType)  # the reply may count the places
        return lambda value: _tidy_items(value, each, keeps_nulls) if isinstance(value, list) else value
    if isinstance(kind, inspect.UnionType) and (members := [tidy for member in kind.types if (tidy := _tidy(member))]):
        return lambda value: _tidy_members(value, members)
    return None


def _unfit_empties(kind: Any) -> list[Any]:
    unfit: list[Any] = [None]
    for empty in _EMPTIES:
        try:
            msgspec.convert(empty, kind, strict=False)
        except msgspec.ValidationError:
            unfit.append(empty)
    return unfit


def _tidy_fields(value: dict[str, Any], inner: dict[str, Tidy], absent: dict[str, list[Any]]) -> dict[str, Any]:
    fields = {name.lower(): item for name, item in value.items() if item or item not in absent.get(name.lower(), ())}
    return fields | {name: tidy(fields[name]) for name, tidy in inner.items() if name in fields}


def _tidy_items(value: list[Any], tidy: Tidy, keeps_nulls: bool) -> list[Any]:
    return [tidy(item) for item in value if keeps_nulls or item is not None]


def _tidy_members(value: Any, members: list[Tidy]) -> Any:
    for tidy in members:
        value = tidy(value)
    return value
