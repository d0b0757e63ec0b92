"""Messages and tools as Go templates see them: Ollama's field names, and its way of printing each as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from pannier.chat.request import Message, Tool, ToolCall

_GO_ESCAPES = {"<": r"\u003c", ">": r"\u003e", "&": r"\u0026", "\u2028": r"\u2028", "\u2029": r"\u2029"}
_PARAMETERS_ORDER = ("type", "$defs", "items", "required", "properties")
_PROPERTY_ORDER = ("anyOf", "type", "items", "description", "enum", "properties", "required")
_TYPESCRIPT = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "array": "any[]",
    "object": "Record<string, any>",
    "null": "null",
}


class _Record(dict[str, Any]):
    """Fields for a template to look up, and the JSON that it prints as."""

    def __init__(self, wire: Any, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.wire = wire


class _Records(list[_Record]):
    """A list that prints as JSON."""


class _Types(list[str]):
    """A property's types, of which a single one prints as the bare word."""


def message(message: Message) -> _Record:
    calls = _Records(_call(call, index) for index, call in enumerate(message.tool_calls))
    fields = {
        "Role": message.role,
        "Content": message.content,
        "Thinking": message.thinking,
        "Images": [],
        "ToolCalls": calls,
        "ToolName": message.tool_name,
        "ToolCallID": message.tool_call_id,
    }
    return _Record({"role": message.role, "content": message.content}, fields)


def tools(tools: Sequence[Tool]) -> _Records:
    return _Records(map(_tool, tools))


def printable(value: Any) -> Any:
    if isinstance(value, _Types) and len(value) <= 1:
        return "".join(value)
    return to_json(value) if isinstance(value, _Record | _Records) else value


def to_json(value: Any) -> str:
    text = json.dumps(_wire(value), ensure_ascii=False, separators=(",", ":"))
    for character, escape in _GO_ESCAPES.items():
        text = text.replace(character, escape)
    return text


def typescript_type(property: Any) -> str:
    if not isinstance(property, _Record) or "AnyOf" not in property:
        return "any"
    names = map(typescript_type, property["AnyOf"]) if property["AnyOf"] else map(_TYPESCRIPT.get, property["Type"])
    return " | ".join(name or "any" for name in names) or "any"


def _wire(value: Any) -> Any:
    """The plain value, with the keys of maps sorted as Go sorts them."""
    if isinstance(value, _Record):
        return value.wire
    if isinstance(value, _Types) and len(value) == 1:
        return value[0]
    if isinstance(value, dict):
        return {key: _wire(value[key]) for key in sorted(value)}
    return [_wire(item) for item in value] if isinstance(value, list) else value


def _call(call: ToolCall, index: int) -> _Record:
    arguments = _Record(_wire(call.arguments), call.arguments)
    wire = {"index": index, "name": call.name, "arguments": arguments.wire}
    function = _Record(wire, {"Index": index, "Name": call.name, "Arguments": arguments})
    return _Record({"id": call.id, "function": wire}, {"ID": call.id, "Function": function})


def _tool(tool: Tool) -> _Record:
    parameters = _schema({"type": "object", "properties": {}} | tool.parameters, _PARAMETERS_ORDER)
    description = {"description": tool.description} if tool.description else {}
    wire = {"name": tool.name, **description, "parameters": parameters.wire}
    function = _Record(wire, {"Name": tool.name, "Description": tool.description, "Parameters": parameters})
    return _Record({"type": "function", "function": wire}, {"Type": "function", "Function": function})


def _schema(schema: Any, order: Iterable[str] = _PROPERTY_ORDER) -> _Record:
    """Keywords that Ollama knows come in its order. It drops the others; here they follow."""
    given = schema if isinstance(schema, dict) else {}
    types, named, any_of = given.get("type", []), given.get("properties"), given.get("anyOf")
    properties = {name: _schema(named[name]) for name in named} if isinstance(named, dict) else {}
    fields = {
        "Type": _Types(map(str, types if isinstance(types, list) else [types])),
        "Description": given.get("description", ""),
        "Enum": given.get("enum", []),
        "Items": given.get("items"),
        "Required": given.get("required", []),
        "Defs": given.get("$defs"),
        "AnyOf": _Records(map(_schema, any_of if isinstance(any_of, list) else ())),
        "Properties": _Record(_wire(properties), properties),
    }
    fields["ToTypeScriptType"] = typescript_type(_Record(None, fields))
    nested = {"properties": fields["Properties"], "anyOf": fields["AnyOf"]}
    keys = dict.fromkeys([*order, *sorted(given)])
    return _Record({key: _wire(nested.get(key, given[key])) for key in keys if key in given}, fields)
