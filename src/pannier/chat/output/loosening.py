"""Puts in place of each rule that no grammar can hold as much of it as one can. A validator checks the rest."""

from itertools import permutations
from typing import Any

from pannier.chat.output import patterns
from pannier.chat.output.kinds import Schema, resolve

_MOST_PERMUTED = 5  # choices in a set: 326 arrays
_MOST_COMPARED = 50  # alternatives
_CHECKED_ONLY = (
    "if", "then", "else", "minContains", "maxContains", "dependentRequired", "dependentSchemas", "unevaluatedItems",
)  # fmt: skip
_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}


def loosen(node: Schema, root: Schema) -> None:
    """Change one part of a normalized schema in place. Its own parts are left to the caller."""
    if node.pop("unevaluatedProperties", True) is False and not node.keys() & _APPLICATORS:
        node.setdefault("additionalProperties", False)
    if isinstance(options := node.get("oneOf"), list):
        del node["oneOf"]
        _set_apart(options, root)
        _add(node, "anyOf", options)
    if isinstance(node.get("pattern"), str):
        _pattern(node)
    if node.pop("uniqueItems", False):
        _unique(node, _target(node.get("items"), root))
    if "propertyNames" in node:
        _names(node, _target(node.pop("propertyNames"), root))
    if "not" in node:
        _negation(node, node.pop("not"))
    if node.pop("contains", None) is not None and isinstance(least := node.get("minContains", 1), int):
        _add(node, "minItems", least)
    for keyword in _CHECKED_ONLY:
        node.pop(keyword, None)


def _add(node: Schema, keyword: str, value: Any) -> None:
    if keyword not in node:
        node[keyword] = value
    elif isinstance(others := node.get("allOf", []), list):
        node["allOf"] = [*others, {keyword: value}]


def _target(node: Any, root: Schema) -> Schema:
    if isinstance(node, dict) and node.keys() == {"$ref"}:
        node = resolve(node["$ref"], root)
    return node if isinstance(node, dict) else {}


def _set_apart(options: list[Any], root: Schema) -> None:
    """Keep an answer from fitting two alternatives of oneOf, where they differ by a tag or by what they require."""
    shapes = [_target(option, root) for option in options]
    if shapes and all(_is_object(shape) and "properties" in shape for shape in shapes):
        for key in shapes[0]["properties"]:
            if all(_choices(_target(shape["properties"].get(key), root)) for shape in shapes):
                for shape in shapes:  # a tag that has a default is not listed as required
                    shape["required"] = list(dict.fromkeys([*shape.get("required", []), key]))
                return
    elif len(options) <= _MOST_COMPARED and all(_is_object(one) and one.keys() == {"required"} for one in options):
        keys = [key for option in options for key in option["required"]]
        for option in options:
            option["properties"] = {key: False for key in keys if key not in option["required"]}


def _is_object(node: Any) -> bool:
    """Its keywords for objects, if it has any, are well-formed."""
    match node:
        case dict() if isinstance(node.get("properties", {}), dict) and isinstance(node.get("required", []), list):
            return all(isinstance(key, str) for key in node.get("required", []))
    return False


def _choices(node: Schema) -> list[Any]:
    listed = [node["const"]] if "const" in node else node.get("enum")
    return listed if isinstance(listed, list) else []


def _pattern(node: Schema) -> None:
    whole = node.pop("pattern")
    regular = patterns.regular(whole)
    for pattern in regular:
        _add(node, "pattern", pattern)
    if regular == [whole] and whole.startswith("^") and whole.endswith("$"):
        node.pop("format", None)  # zod spells each format out, and its "time" has no zone


def _unique(node: Schema, items: Schema) -> None:
    choices = _choices(items)
    if not choices or "prefixItems" in node:
        return
    _add(node, "maxItems", len(choices))
    if len(choices) <= _MOST_PERMUTED and node.get("type") == "array":
        _add(node, "enum", [list(some) for count in range(len(choices) + 1) for some in permutations(choices, count)])


def _names(node: Schema, names: Schema) -> None:
    if "properties" in node or "patternProperties" in node:
        return
    values = node.get("additionalProperties", True)
    if keys := [key for key in _choices(names) if isinstance(key, str)]:
        node.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
    elif isinstance(names.get("pattern"), str):
        node.update(patternProperties={patterns.regular(names["pattern"])[0]: values}, additionalProperties=False)


def _negation(node: Schema, forbidden: Any) -> None:
    match forbidden:
        case True | dict() if forbidden in (True, {}):
            _add(node, "enum", [])
        case {"required": [str(key)], **others} if not others:
            _add(node, "properties", {key: False})
        case dict() if forbidden.keys() <= {"enum", "const"} and isinstance(node.get("enum"), list):
            node["enum"] = [value for value in node["enum"] if value not in _choices(forbidden)]
