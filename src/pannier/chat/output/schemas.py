"""Prepares a client's JSON Schema for llguidance, and finds the place in it that cannot be enforced."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pannier.chat.output.checker import Checker
from pannier.chat.output.kinds import Schema
from pannier.errors import InvalidRequestError

# llguidance compiles by recursion, and a deeper schema could overflow its stack, in a runner too.
_DEEPEST = 100  # steps in a JSON pointer
_DEEPEST_BY_REFERENCE = 1500
_MOST_PARTS = 5000
_MOST_PROBES = 200

# Room for indented JSON, but no endless run of blanks for a weak model to lose itself in.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n{1,2}[ \t]{0,24}"}}

_DEFINITIONS = ("$defs", "definitions")
_MAPS = {*_DEFINITIONS, "properties", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_RULES = {
    "$ref", "type", "enum", "const", "required", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "pattern", "format", "minItems", "maxItems",
    "minProperties", "maxProperties",
}  # fmt: skip
# Dropping $schema matters: under an old draft, llguidance passes over newer keywords without a word.
_NOTES = {
    "$schema", "$comment", "$id", "id", "$anchor", "title", "description", "default", "example", "examples",
    "deprecated", "readOnly", "writeOnly", "nullable", "discriminator", "contentEncoding", "contentMediaType",
    "propertyOrdering", "strict",
}  # fmt: skip
_UNSUPPORTED = {
    "uniqueItems", "not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties",
    "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_ALWAYS_TRUE = (("uniqueItems", False), ("propertyNames", {"type": "string"}))

_checker = Checker()


def prepare(schema: Schema, subject: str, *, strict: bool) -> Schema:
    """Return the schema without its annotations, or raise InvalidRequestError and say where it fails.

    With `strict`, a keyword that means nothing is refused too, since it is likely a misspelt rule.
    """
    prepared: Schema = json.loads(json.dumps(schema))
    nodes = []
    for path, node in _walk(prepared, "#"):
        if path.count("/") > _DEEPEST:
            raise InvalidRequestError(f"{subject} is nested more than {_DEEPEST} levels deep; flatten it")
        _drop_notes(node, f"{subject} cannot be enforced at {path}", strict)
        nodes.append((path, node))
    _check_size(nodes, subject)
    if not any(_combines(node) for _, node in nodes):
        for _, node in nodes:
            _close(node)
    if problem := compile_error(f"start: {directive(prepared, prepared)}"):
        path = _locate(prepared, nodes, problem)
        raise InvalidRequestError(f"{subject} cannot be compiled at {path}: {problem}; correct or simplify that part")
    return prepared


def outline(schema: Schema) -> Schema:
    """Return only the names, types and choices of a schema."""
    outlined: Schema = json.loads(json.dumps(schema))
    for _, node in _walk(outlined, "#"):
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        for keyword in node.keys() - _MAPS - _SCHEMAS - {"$ref", "type", "enum", "const", "required"}:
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
    if message.startswith("oneOf"):
        return "the alternatives of oneOf may overlap, which only anyOf allows"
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
                    yield from _walk(child, f"{path}/{keyword}/{name.replace('~', '~0').replace('/', '~1')}")


def _check_size(nodes: list[tuple[str, Schema]], subject: str) -> None:
    if len(nodes) > _MOST_PARTS:
        raise InvalidRequestError(f"{subject} has {len(nodes):,} parts, and the limit is {_MOST_PARTS:,}; shorten it")
    paths = {path for path, _ in nodes}
    depths: dict[str, int] = {}  # no chain of references enters a target twice
    for path, node in nodes:
        if target := str(node.get("$ref", "")):
            depths[target] = max(depths.get(target, 0), path.count("/"))
            if unquote(target) not in paths:
                raise InvalidRequestError(
                    f"{subject} refers at {path} to {target}, which is not a part of it; define that under $defs"
                )
    if sum(depths.values()) > _DEEPEST_BY_REFERENCE:
        raise InvalidRequestError(
            f"{subject} has {len(depths):,} references that could nest {sum(depths.values()):,} levels deep, "
            f"and the limit is {_DEEPEST_BY_REFERENCE:,}; use fewer"
        )


def _drop_notes(node: Schema, where: str, strict: bool) -> None:
    for keyword in [key for key in node if key not in _RULES and key not in _SCHEMAS and key not in _MAPS]:
        value = node.pop(keyword)
        if keyword in _UNSUPPORTED and (keyword, value) not in _ALWAYS_TRUE:
            raise InvalidRequestError(f'{where}: "{keyword}" is not supported; remove it and check that rule yourself')
        if strict and keyword not in _UNSUPPORTED and keyword not in _NOTES and not keyword.startswith("x-"):
            raise InvalidRequestError(
                f'{where}: "{keyword}" is not a JSON Schema keyword; correct it, or start it with "x-" if it is a note'
            )


def _combines(node: Schema) -> bool:
    """Tell whether the node's meaning could change, rather than narrow, if objects in it were closed."""
    return "allOf" in node or "oneOf" in node or (("$ref" in node or "anyOf" in node) and _describes_object(node))


def _describes_object(node: Schema) -> bool:
    return any(keyword in node for keyword in ("properties", "required", "minProperties"))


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
    definitions = {keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}
    suspects = sorted(nodes[:_MOST_PROBES], key=lambda entry: ("$ref" in entry[1], -entry[0].count("/")))
    for path, node in suspects:
        own = compile_error(f"start: %json {json.dumps(definitions | node)}")
        if own == problem or (own.startswith("Unsatisfiable") and problem.startswith("Unsatisfiable")):
            return path
    return "#"
