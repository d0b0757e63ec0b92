"""Rewrites a client's JSON Schema, of any draft or dialect, as one of draft 2020-12 that means the same."""

import re
from typing import Any

from pannier.chat.output import patterns
from pannier.chat.output.kinds import Schema, resolve
from pannier.errors import InvalidRequestError

# llguidance compiles by recursion, and a deeper schema could overflow its stack, in a runner too.
_DEEPEST = 100  # steps in a JSON pointer
_MOST_PARTS = 5000

_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_LISTS = {"prefixItems", "anyOf", "oneOf", "allOf"}
_SINGLES = {
    "items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems",
    "unevaluatedProperties",
}  # fmt: skip
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_VALUES = {
    "type", "enum", "const", "required", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "pattern", "format", "uniqueItems", "dependentRequired",
}  # fmt: skip
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_ALWAYS_TRUE: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("type", "any"),
    ("required", []),
    ("properties", []),  # how PHP and Lua write an empty object
)


def normalized(schema: Schema, subject: str) -> Schema:
    """Annotations, unknown keywords and unknown formats are left out. References point to the root or its `$defs`."""
    return _Normalizer(schema, subject).whole()


def escaped(name: str) -> str:
    """As a step in a JSON pointer."""
    return name.replace("~", "~0").replace("/", "~1")


class _Normalizer:
    def __init__(self, root: Schema, subject: str) -> None:
        self._root, self._subject = root, subject
        self._anchors = _anchors(root)
        self._names: dict[str, str] = {}  # in $defs, by the reference as it was written
        self._pending: list[tuple[str, Any]] = []
        self._parts = 0

    def whole(self) -> Schema:
        root, definitions = self._node(self._root, "#"), {}
        while self._pending:
            name, target = self._pending.pop()
            definitions[name] = self._node(target, f"#/$defs/{name}")
        return dict(root, **({"$defs": definitions} if definitions else {}))

    def _node(self, given: Any, path: str) -> Any:
        if not isinstance(given, dict):
            return given
        self._count(path)
        node: Schema = {}
        for keyword, value in _modern(given).items():
            if keyword in _REFERENCES and isinstance(value, str):
                node["$ref"] = self._reference(value, path)
            elif keyword in _MAPS and isinstance(value, dict):
                node[keyword] = {key: self._node(value[key], f"{path}/{keyword}/{escaped(key)}") for key in value}
            elif keyword in _LISTS and isinstance(value, list):
                node[keyword] = [self._node(item, f"{path}/{keyword}/{index}") for index, item in enumerate(value)]
            elif keyword in _SINGLES:
                node[keyword] = self._node(value, f"{path}/{keyword}")
            elif keyword in _COUNTS:
                node[keyword] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif keyword in _VALUES or keyword in _MAPS or keyword in _LISTS:
                node[keyword] = value
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True and path != "#" else node

    def _count(self, path: str) -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise InvalidRequestError(f"{self._subject} has more than {_MOST_PARTS:,} parts; shorten it")
        if path.count("/") > _DEEPEST:
            raise InvalidRequestError(f"{self._subject} is nested more than {_DEEPEST} levels deep; flatten it")

    def _reference(self, written: str, path: str) -> str:
        document, _, fragment = written.partition("#")
        target = self._anchors.get(document) if document else self._root
        if fragment and target is not None:
            target = resolve(f"#{fragment}", target) if fragment[0] == "/" else self._anchors.get(f"#{fragment}")
        if target is self._root:
            return "#"
        if not isinstance(target, dict | bool):
            raise InvalidRequestError(
                f"{self._subject} refers at {path} to {written}, which is not a part of it; define that under $defs"
            )
        if written not in self._names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", written.rpartition("/")[2])
            self._names[written] = name if written == f"#/$defs/{name}" else f"{name}-{len(self._names)}"
            self._pending.append((self._names[written], target))
        return f"#/$defs/{self._names[written]}"


def _anchors(root: Schema) -> dict[str, Schema]:
    """The parts that have a name, by the reference that leads to each."""
    found: dict[str, Schema] = {}
    pending: list[Any] = [root]
    for node in pending:
        if isinstance(node, dict):
            for keyword, mark in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := node.get(keyword), str):
                    found.setdefault((mark + name).removesuffix("#"), node)
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return found


def _modern(given: Schema) -> Schema:
    """One part's own keywords, with those of old drafts and of OpenAPI translated."""
    node = {k: v for k, v in given.items() if (v is not None or k == "const") and (k, v) not in _ALWAYS_TRUE}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if node.get("prefixItems") == []:
        del node["prefixItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(dependencies := node.get("dependencies"), dict):
        for key, rule in dependencies.items():
            keyword = "dependentRequired" if isinstance(rule, list) else "dependentSchemas"
            node[keyword] = {key: rule, **(node[keyword] if isinstance(node.get(keyword), dict) else {})}
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(properties := node.get("properties"), dict):
        marked = [key for key, part in properties.items() if isinstance(part, dict) and part.get("required") is True]
        if marked and isinstance(required := node.get("required", []), list):
            node["required"] = required + [key for key in marked if key not in required]
    if "type" in node:
        node["type"] = [*map(_type, node["type"])] if isinstance(node["type"], list) else _type(node["type"])
    if isinstance(node.get("pattern"), str):
        node["pattern"] = patterns.standard(node["pattern"])
    if re.fullmatch(r"uuid\d", str(node.get("format"))):
        node["format"] = "uuid"
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    return node


def _type(name: Any) -> Any:
    return _TYPES.get(name.lower(), name.lower()) if isinstance(name, str) else name
