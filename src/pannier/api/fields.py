"""Translations of single fields that several dialects share."""

import base64
import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from pannier.chat.request import Logprob, Message, Role, ThinkLevel
from pannier.errors import InvalidRequestError
from pannier.options import INT32_MAX
from pannier.units import parse_duration

Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
KeepAlive = float | str | None
Bias = dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")], float]
Effort = Annotated[str, Meta(max_length=64)]
Part = str | bytes  # text, or an image or audio file

ANY_OBJECT = {"type": "object"}

_ROLES = {"": "user", "developer": "system", "function": "tool"}
_SWITCHES = {"none": False, "off": False, "false": False, "on": True, "true": True}
_FOREVER_S = 100 * 365 * 86400
_SECONDS = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_TEXT_URL = re.compile(r"data:(text/[\w.+-]+|application/json)(;charset=utf-8)?;base64,", re.IGNORECASE)
_BASE64 = str.maketrans("-_", "+/", " \t\r\n=")
# Claude Code opens its system prompt with this. It changes between requests, so no prefix would ever be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*+[\w-]++=[^;\s]*+;?)++\s*")


def refuse(remedy: str, **fields: object) -> None:
    """Refuse those of the fields that are set: passing one over would give the client a wrong result."""
    for name, value in fields.items():
        if value:
            raise InvalidRequestError(f"this server cannot honour `{name}` as it is given; {remedy}")


def role(name: str) -> Role:
    name = name.lower()
    return _ROLES.get(name, name)


def think(*ways_to_say: bool | Effort | None) -> bool | ThinkLevel | None:
    """The first that is set. Which levels exist is for the model's template to say."""
    said = next((way for way in ways_to_say if way not in (None, "")), None)
    return _SWITCHES.get(said.lower(), said.lower()) if isinstance(said, str) else said


def thinking_budget(tokens: int | None) -> int | None:
    """A negative budget is no limit."""
    return None if tokens is None or tokens < 0 else min(tokens, INT32_MAX)


def thinking_in(variables: dict[str, Any]) -> bool | Effort | None:
    """What a template's variables say about thinking, which the parser of the answer must know too."""
    switch, level = variables.get("enable_thinking", variables.get("thinking")), variables.get("reasoning_effort")
    if switch is not False and isinstance(level, str):
        return level
    return switch if isinstance(switch, bool) else None


def keep_alive_s(value: KeepAlive) -> float | None:
    if value is None or value == "":
        return None
    try:
        is_duration = isinstance(value, str) and not _SECONDS.fullmatch(value.strip())
        seconds = parse_duration(str(value).strip()) if is_duration else float(value)
    except ValueError as error:
        raise InvalidRequestError(f"keep_alive: {error}") from None
    return seconds if 0 <= seconds < _FOREVER_S else math.inf


def logit_bias(bias: Bias) -> dict[int, float]:
    return {int(token): min(max(value, -100), 100) for token, value in bias.items()}


def options(extra: dict[str, Any], **named: object) -> dict[str, Any]:
    """Ollama's options from a dialect's own fields, over those given by name."""
    return extra | {name: value for name, value in named.items() if value is not None}


def top_logprobs(wanted: bool, count: int) -> int | None:
    return count if wanted or count else None


def media(text: str) -> bytes:
    """An image or audio file from base64, bare or in a data URL. Nothing is ever fetched."""
    if text[:5].lower() == "data:":
        text = text.partition(";base64,")[2] if ";base64," in text else text
    elif "://" in text[:16]:
        raise InvalidRequestError("the server does not fetch images or audio; send the file in base64, as a data URL")
    try:
        digits = text.translate(_BASE64)
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InvalidRequestError("an image or a clip is not valid base64; send its bytes in standard base64") from None


def text_file(url: str) -> str | None:
    """The text of a file in a data URL, or None if it is another kind of file."""
    return media(url).decode("utf-8-sig", "replace") if _TEXT_URL.match(url) else None


def unreadable_result(kind: str) -> str:
    """Stands for a part of a tool's result. A refusal would come back with every later turn."""
    return f"[The tool returned a {kind[:40]} block that you cannot read.]"


def images(texts: Iterable[str | None]) -> tuple[bytes, ...]:
    return tuple(file for text in texts if text and (file := media(text)))


def message(role: Role, parts: Sequence[Part], separator: str = "", **rest: Any) -> Message:
    """One message from text and images, each image in its place."""
    parts = [part for part in map(_without_header, parts) if part] if role == "system" else list(filter(None, parts))
    text: list[str] = []
    for index, part in enumerate(parts):
        if index and isinstance(part, str) and isinstance(parts[index - 1], str):
            text.append(separator)
        text.append(part if isinstance(part, str) else "[img]")
    return Message(role, "".join(text), images=tuple(part for part in parts if isinstance(part, bytes)), **rest)


def _without_header(part: Part) -> Part:
    return _BILLING_HEADER.sub("", part) if isinstance(part, str) else part


def conversation(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages, with each tool result named after the call it answers: templates want the name."""
    names: dict[str, str] = {}
    named = []
    for each in messages:
        names.update((call.id, call.name) for call in each.tool_calls if call.id)
        unnamed = each.tool_call_id and not each.tool_name
        if each.role == "system":
            each = replace(each, content=_BILLING_HEADER.sub("", each.content))
        named.append(replace(each, tool_name=names.get(each.tool_call_id, "")) if unnamed else each)
    return tuple(named)


def logprobs(entries: Iterable[Logprob]) -> list[dict[str, Any]]:
    return [_logprob(entry) | {"top_logprobs": list(map(_logprob, entry.alternatives))} for entry in entries]


def _logprob(entry: Logprob) -> dict[str, Any]:
    # JSON has no minus infinity; this stand-in is OpenAI's.
    logprob = max(entry.logprob, -9999.0)
    return {"token": entry.piece.decode(errors="replace"), "logprob": logprob, "bytes": list(entry.piece)}
