"""Writes earlier tool calls as their model would have, for a template that has no place for them."""

import json
from collections.abc import Sequence

from pannier.chat.output.syntax import Calls, Envelope, Maybe, Part, PythonList
from pannier.chat.request import ToolCall

_PLAIN_JSON = Calls((Envelope(),))


def written(calls: Sequence[ToolCall], syntax: Calls | None) -> str:
    """Plain JSON, where the family writes a call in several parts."""
    if syntax is None or not all(isinstance(part, str | Maybe | Envelope | PythonList) for part in syntax.parts):
        syntax = _PLAIN_JSON
    together = any(
        isinstance(part, PythonList) or (isinstance(part, Envelope) and part.listed) for part in syntax.parts
    )
    groups = [calls] if together else [[call] for call in calls]
    return (
        syntax.before
        + "\n".join("".join(_part(part, group) for part in syntax.parts) for group in groups)
        + syntax.after
    )


def _part(part: Part, calls: Sequence[ToolCall]) -> str:
    match part:
        case Envelope(name_key, arguments_key, listed):
            objects = [{name_key: call.name, arguments_key: call.arguments} for call in calls]
            return json.dumps(objects if listed else objects[0], ensure_ascii=False)
        case PythonList(bracketed):
            texts = list(map(_python, calls))
            return f"[{', '.join(texts)}]" if bracketed else "\n".join(texts)
        case Maybe(text):
            return text
    return str(part)


def _python(call: ToolCall) -> str:
    return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"
