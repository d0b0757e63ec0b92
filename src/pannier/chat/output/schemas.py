"""Prepares a client's JSON Schema for llguidance, and finds the place in it that cannot be compiled."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pannier.chat.output.checker import Checker
from pannier.chat.output.kinds import Schema
from pannier.chat.output.loosening import loosen
from pannier.chat.output.normalizing import escaped, normalized
from pannier.errors import InvalidRequestError

_DEEPEST_BY_REFERENCE = 1500
_MOST_PROBES = 200

# Room for indented JSON, but no endless run of blanks for a weak model to lose itself in.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n{1,2}[ \t]{0,24}"}}

_MAPS = {"$defs", "properties", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_OUTLINE = {*_MAPS, *_SCHEMAS, "$ref", "type", "enum", "const", "required"}
_OBJECT_RULES = {"properties", "required", "minProperties"}
_CONDITIONS = {"if", "dependentRequired", "dependentSchemas", "contains"}
# llguidance takes these in most forms, but not in all.
_DISPENSABLE = (
    "pattern", "patternProperties", "minProperties", "maxProperties", "multipleOf", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum",
)  # fmt: skip

_checker = Checker()


@dataclass(frozen=True)
class Prepared:
    enforced: Schema  # by the grammar
    checked: Schema | None  # by the validator afterwards; None if the grammar is enough


def prepare(schema: Schema, subject: str, *, always_checked: bool = False) -> Prepared:
    """Raises InvalidRequestError, with the place, for a schema that is faulty or that nothing fits."""
    whole = normalized(schema, subject)
    enforced: Schema = json.loads(json.dumps(whole))
    _check_references(enforced, subject)
    conditional = any(node.keys() & _CONDITIONS for _, node in _walk(enforced, "#"))
    for _, node in _walk(enforced, "#"):
        loosen(node, enforced)
    exact, nodes = enforced == whole, list(_walk(enforced, "#"))
    if not conditional and not any(_combines(node) for _, node in nodes):
        for _, node in nodes:
            _close(node)
    for drop in (_drop_refused, _drop_dispensable, None):
        if not (problem := compile_error(f"start: {directive(enforced, enforced)}")):
            break
        if drop is None or problem.startswith("Unsatisfiable"):
            path = _locate(enforced, nodes, problem)
            raise InvalidRequestError(
                f"{subject} cannot be compiled at {path}: {problem}; correct or simplify that part"
            )
        drop([node for _, node in nodes])
        exact = False
    if exact and not always_checked:
        return Prepared(enforced, None)
    if (flaw := _checker.flaw(whole)) and not exact:
        raise InvalidRequestError(f"{subject} is faulty {flaw}; correct that part")
    return Prepared(enforced, None if flaw else whole)


def outline(schema: Schema, subject: str) -> Schema:
    """Return only the names, types and choices of a schema."""
    outlined = normalized(schema, subject)
    for _, node in _walk(outlined, "#"):
        for keyword in node.keys() - _OUTLINE:
            del node[keyword]
    return outlined


def directive(schema: Schema, root: Schema) -> str:
    """Return the Lark expression for JSON that fits `root`, or a part of it whose references point into it."""
    if schema is not root and '"$ref"' in json.dumps(schema):
        schema = json.loads(
            json.dumps(schema | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        )
    return f"%json {json.dumps(schema | _OPTIONS)}"


def compile_error(lark: str) -> str:
    """Return llguidance's complaint about a grammar in one line, or ""."""
    if not (complaint := _checker.complaint(lark)):
        return ""
    message = re.split(r"\n +\d+ \|", complaint)[0].rpartition("failed to compile JSON schema: ")[2]
    return " ".join(message.split())[:300]


def _walk(node: Any, path: str) -> Iterator[tuple[str, Schema]]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _walk(item, f"{path}/{index}")
    elif isinstance(node, dict):
        yield path, node
        for keyword, value in node.items():
            if keyword in _SCHEMAS:
                yield from _walk(value, f"{path}/{keyword}")
            elif keyword in _MAPS and isinstance(value, dict):
                for name, child in value.items():
                    yield from _walk(child, f"{path}/{keyword}/{escaped(name)}")


def _check_references(root: Schema, subject: str) -> None:
    depths: dict[str, int] = {}  # no chain of references enters a target twice
    for path, node in _walk(root, "#"):
        if target := node.get("$ref"):
            depths[target] = max(depths.get(target, 0), path.count("/"))
    if sum(depths.values()) > _DEEPEST_BY_REFERENCE:
        raise InvalidRequestError(
            f"{subject} has {len(depths):,} references that could nest {sum(depths.values()):,} levels deep, "
            f"and the limit is {_DEEPEST_BY_REFERENCE:,}; use fewer"
        )


def _drop_refused(nodes: list[Schema]) -> None:
    """Drop each rule that llguidance refuses even on its own."""
    rules = ((node, keyword) for node in nodes for keyword in _DISPENSABLE if keyword in node)
    for node, keyword in islice(rules, _MOST_PROBES):
        probe = {key: node[key] for key in (keyword, "type", "required", "properties") if key in node}
        for key in probe.keys() & _MAPS:
            probe[key] = dict.fromkeys(probe[key], True) if isinstance(probe[key], dict) else probe[key]
        if compile_error(f"start: %json {json.dumps(probe)}"):
            _drop(node, keyword)


def _drop_dispensable(nodes: list[Schema]) -> None:
    for node in nodes:
        for keyword in node.keys() & _DISPENSABLE:
            _drop(node, keyword)


def _drop(node: Schema, keyword: str) -> None:
    del node[keyword]
    if keyword == "patternProperties":
        node.pop("additionalProperties", None)


def _combines(node: Schema) -> bool:
    """Tell whether the node's meaning could change, rather than narrow, if objects in it were closed."""
    parts = [node, *(node["allOf"] if isinstance(node.get("allOf"), list) else ())]
    keywords = [part.keys() for part in parts if isinstance(part, dict)]
    return sum(bool(keys & _OBJECT_RULES) + len(keys & {"$ref", "anyOf"}) for keys in keywords) > 1 or any(
        "allOf" in keys for keys in keywords[1:]
    )


def _close(node: Schema) -> None:
    """Allow only the listed properties: a model that may invent more tends to go on inventing."""
    match node:
        case {"patternProperties": _} | {"minProperties": _}:
            pass
        case {"properties": dict(properties)} if properties:
            required = node.get("required", [])
            if isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required):
                node.setdefault("additionalProperties", False)


def _locate(root: Schema, nodes: list[tuple[str, Schema]], problem: str) -> str:
    """Return the path of the innermost part that fails in the same way on its own."""
    definitions = {"$defs": root.get("$defs", {})}
    suspects = sorted(nodes[:_MOST_PROBES], key=lambda entry: ("$ref" in entry[1], -entry[0].count("/")))
    for path, node in suspects:
        own = compile_error(f"start: %json {json.dumps(definitions | node)}")
        if own == problem or (own.startswith("Unsatisfiable") and problem.startswith("Unsatisfiable")):
            return path
    return "#"
