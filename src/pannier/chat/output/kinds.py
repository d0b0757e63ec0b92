"""Which JSON types a tool's schema allows for an argument, and reading an argument as one of them."""

from functools import reduce
from typing import Any
from urllib.parse import unquote

from pannier.chat.output.stream import MalformedError
from pannier.chat.output.values import parse_value

Schema = dict[str, Any]

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_STEPS = 1000  # references may form a cycle


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Split a schema into alternatives that each have one `type`, or none if any will do."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        node = pending.pop()
        node = node if isinstance(node, dict) else {}
        alternatives = _split(node, root)
        if alternatives is None:
            found.append(node)
        else:
            pending.extend(reversed(alternatives))
    return found


def _split(node: Schema, root: Schema) -> list[Schema] | None:
    def merged(keyword: str, *others: Any) -> Schema:
        return reduce(_merge, others, {key: value for key, value in node.items() if key != keyword})

    match node:
        case {"$ref": str(pointer)}:
            return [merged("$ref", resolve(pointer, root))]
        case {"allOf": list(parts)}:
            return [merged("allOf", *parts)]
        case {"anyOf": list(options)}:
            return [merged("anyOf", option) for option in options]
        case {"oneOf": list(options)}:
            return [merged("oneOf", option) for option in options]
        case {"type": list(kinds)}:
            return [merged("type", {"type": kind}) for kind in kinds]
        case {"enum": list(values)} if "type" not in node:
            kinds = list(dict.fromkeys(map(kind_of, values)))
            return [node | {"type": kind, "enum": [v for v in values if kind_of(v) == kind]} for kind in kinds]
        case {"const": value}:
            return [merged("const", {"enum": [value]})]
        case {"properties": _} | {"items": _} if "type" not in node:
            return [node | {"type": "object" if "properties" in node else "array"}]
    return None


def _merge(schema: Schema, other: Any) -> Schema:
    both = schema | other if isinstance(other, dict) else schema
    match schema, other:
        case {"properties": dict(ours)}, {"properties": dict(theirs)}:
            shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            both["properties"] = ours | theirs | shared
    match schema, other:
        case {"required": list(these)}, {"required": list(those)}:
            both["required"] = these + those
    return both


def resolve(pointer: str, root: Schema) -> Any:
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return node


def typed(text: str, key: str, parameters: Schema, *, quoted: bool) -> Any:
    """Read an argument's text as what its schema asks for. Text that is no such thing stays text.

    `quoted` says that the model marked it as a string, which stands wherever a string is allowed.
    """
    options = _options(key, parameters)
    kinds = [option.get("type") for option in options]
    if quoted and ("string" in kinds or None in kinds):
        return text
    if all(kind == "string" for kind in kinds) or any(_lists(option, text) for option in options):
        return text
    try:
        value = parse_value(text)
    except MalformedError:
        return text
    kind = kind_of(value)
    if kind == "number" and "number" not in kinds and "integer" in kinds and value.is_integer():
        return int(value)
    fits = kind in kinds or None in kinds or (kind == "integer" and "number" in kinds)
    return value if kind != "string" and (fits or (kind == "null" and "string" not in kinds)) else text


def _options(key: str, parameters: Schema) -> list[Schema]:
    options = []
    for shape in branches(parameters, parameters):
        properties = shape.get("properties")
        declared = properties.get(key) if isinstance(properties, dict) else None
        options += branches(declared or shape.get("additionalProperties"), parameters)
    return options


def _lists(option: Schema, text: str) -> bool:
    return isinstance(option.get("enum"), list) and text in option["enum"]
