"""Says in plain words what is wrong with a field, from the decoder's complaint."""

import re
from collections.abc import Iterator

from msgspec import inspect

_KINDS = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "array": "an array",
    "object": "an object",
    "null": "null",
}
_BOUNDS = {">=": "at least", "<=": "at most"}


def describe(complaint: str, kind: inspect.Type) -> str:
    what, _, place = complaint.partition(" - at ")
    path = place.rpartition("`$")[2].strip(".`")
    field = f"`{path}`" if path else "the request body"
    if place.startswith("`key`"):
        return f"the keys of {field} must be token ids; get them from /api/tokenize"
    if match := re.fullmatch(r"Object missing required field `(.*)`", what):
        return f"{field} has no `{match[1]}`; add it"
    if match := re.fullmatch(r"Invalid (?:enum )?value (.*)", what, re.DOTALL):
        values = ", ".join(filter(None, _values(kind, re.findall(r"[a-z_]\w*|\[", path))))
        return f"{field} cannot be {match[1]:.40}; give one of {values}"
    if match := re.fullmatch(r"Expected `([\w |]+)`, got `(\w+)`", what):
        wanted = " or ".join(_KINDS.get(each, each) for each in match[1].split(" | ") if each != "null")
        return f"{field} is {_KINDS.get(match[2], match[2])}; give {wanted}"
    if match := re.fullmatch(r"Expected `\w+` (of length )?([<>]=) (\S+)", what):
        return f"{field} must be {_BOUNDS[match[2]]} {match[3]}{' long' if match[1] else ''}"
    return f"{field} is not valid ({what:.200}); correct it or leave it out"


def _values(kind: inspect.Type, steps: list[str]) -> Iterator[str]:
    """The values that the field at the end of these steps takes."""
    match kind:
        case inspect.UnionType():
            for member in kind.types:
                yield from _values(member, steps)
        case inspect.LiteralType() if not steps:
            yield from map(str, kind.values)
        case inspect.CollectionType() if steps:
            yield from _values(kind.item_type, steps[1:])
        case inspect.StructType() if steps:
            for field in kind.fields:
                if field.encode_name == steps[0]:
                    yield from _values(field.type, steps[1:])
