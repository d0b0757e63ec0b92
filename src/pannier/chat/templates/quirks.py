"""Jinja templates disagree on the shape of their messages. Each one's quirks are learnt by trying it on samples."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto
from functools import reduce
from itertools import combinations
from operator import or_
from typing import Any

import msgspec
from msgspec.structs import replace

from pannier.chat.output.syntax import Calls
from pannier.chat.output.writing import written
from pannier.chat.placeholders import PLACEHOLDER, placeholder
from pannier.chat.request import Message, Tool, ToolCall
from pannier.chat.templates import histories
from pannier.chat.templates.interface import Conversation
from pannier.errors import InvalidRequestError


class Quirk(Flag):
    PARTS = auto()  # content is a list of typed parts
    TOOLS_ALWAYS = auto()  # no tools is an empty list
    FUNCTIONS_TEXT = auto()  # tools are JSON text in `functions`
    TOOLS_IN_SYSTEM = auto()  # it shows calls, and leaves the list of tools to the system message
    NO_SYSTEM = auto()
    ONE_SYSTEM = auto()  # and only at the start
    ALTERNATING = auto()  # no two messages of one role in a row
    TEXT_ARGUMENTS = auto()
    NULL_CONTENT = auto()  # calls are shown only where the content is null
    SHORT_IDS = auto()  # of nine letters and digits
    NAMED_IDS = auto()  # the id of a call is all that names its function
    THINKING_ALWAYS = auto()  # no thinking is an empty string
    THINKING_ONLY = auto()  # a message with calls has thinking or content, not both
    ONE_CALL = auto()  # in a message
    PAIRED = auto()  # a result is shown only after its call
    USER_FIRST = auto()  # the first message after the system's is taken for the user's
    NO_RESULTS = auto()  # there is no place for a tool's result
    NO_CALLS = auto()  # it shows results, and expects the calls in the content
    SYSTEM_AT_QUESTION = auto()  # the system's text is shown only in a last message of the user's


Render = Callable[[Conversation, Quirk], str]

_USER = Message("user", "sample_user")
_SYSTEM = Message("system", "sample_system")
_ANSWER = Message("assistant", "sample_answer")
_NEXT = Message("user", "sample_next")
_CALL = Message("assistant", tool_calls=(ToolCall("sample_call", {"text": "sample_argument"}, "call_1"),))
_RESULT = Message("tool", "sample_result", tool_name="tool", tool_call_id="call_1")
_SECOND_CALL = ToolCall("sample_call", {"text": "sample_second"}, "call_2")
_TWO_CALLS = Message("assistant", tool_calls=(*_CALL.tool_calls, _SECOND_CALL))
_SECOND_RESULT = replace(_RESULT, tool_call_id="call_2")
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text"}}, "required": []}
_TOOLS = (Tool("sample_tool", "A tool", _PARAMETERS),)

# A sample, the words that its prompt must show, and the quirks that may be the reason if it does not.
_TRIALS: list[tuple[Conversation, str, Quirk]] = [
    (Conversation((_USER,)), "user", Quirk.PARTS | Quirk.TOOLS_ALWAYS | Quirk.FUNCTIONS_TEXT),
    (Conversation((_USER, _ANSWER, _NEXT)), "answer", Quirk.THINKING_ALWAYS),
    (Conversation((_SYSTEM, _USER)), "system user", Quirk.NO_SYSTEM | Quirk.ALTERNATING),
    (Conversation((_USER, _NEXT)), "user next", Quirk.ALTERNATING),
    (
        Conversation((_SYSTEM, _USER, _ANSWER, Message("system", "sample_late"), _NEXT)),
        "system late next",
        Quirk.ONE_SYSTEM | Quirk.ALTERNATING,
    ),
    (Conversation((_USER,), _TOOLS), "tool", Quirk.TOOLS_IN_SYSTEM),
    (
        Conversation((_USER, _CALL, _RESULT), _TOOLS),
        "call argument result",
        Quirk.TEXT_ARGUMENTS | Quirk.NULL_CONTENT | Quirk.SHORT_IDS | Quirk.NAMED_IDS,
    ),
    (
        Conversation((_USER, replace(_CALL, content="Well", thinking="Hm"), _RESULT), _TOOLS),
        "argument result",
        Quirk.THINKING_ONLY,
    ),
    (Conversation((_USER, _CALL, _RESULT), _TOOLS), "result", Quirk.NO_RESULTS),
    (Conversation((_USER, _CALL, _RESULT), _TOOLS), "argument result", Quirk.NO_CALLS),
    (Conversation((_SYSTEM, _USER, _CALL, _RESULT), _TOOLS), "system", Quirk.SYSTEM_AT_QUESTION),
    (Conversation((_USER, _TWO_CALLS, _RESULT, _SECOND_RESULT), _TOOLS), "argument second", Quirk.ONE_CALL),
    (Conversation((_USER, _RESULT, _NEXT), _TOOLS), "result", Quirk.PAIRED),
    (Conversation((_SYSTEM, _CALL, _RESULT), _TOOLS), "argument", Quirk.USER_FIRST),
]


def learn(render: Render) -> Quirk:
    """The fewest quirks with which the template shows all that it is given."""
    learnt = Quirk(0)
    for sample, words, suspects in _TRIALS:
        candidates = (learnt | some for some in _subsets(suspects))
        learnt = next((quirk for quirk in candidates if _shows(attempt(render, sample, quirk), words)), learnt)
    return learnt


def image_text(render: Render, quirk: Quirk) -> str:
    """What a template that takes parts writes for an image."""
    sample = Conversation((Message("user", f"sample_user{placeholder(0)}"),))
    text = attempt(render, sample, quirk) if Quirk.PARTS in quirk else ""
    return text.partition("sample_user")[2].rpartition(placeholder(0))[0]


def _subsets(quirks: Quirk) -> Iterator[Quirk]:
    for count in range(len(quirks) + 1):
        yield from (reduce(or_, chosen, Quirk(0)) for chosen in combinations(quirks, count))


def attempt(render: Render, sample: Conversation, quirk: Quirk) -> str:
    try:
        return render(sample, quirk)
    except InvalidRequestError:
        return ""


def _shows(text: str, words: str) -> bool:
    printed_as_python = "{'text': 'sample_" in text
    moved_to_front = -1 < text.find("sample_late") < text.find("sample_answer")  # which spoils the cached prefix
    return not printed_as_python and not moved_to_front and all(f"sample_{word}" in text for word in words.split())


def shape(conversation: Conversation, quirk: Quirk, syntax: Calls | None) -> list[dict[str, Any]]:
    """Fresh copies of the messages, in the form that a template with these quirks reads."""
    messages: Sequence[Message] = conversation.messages
    if not quirk:
        return [_plain(message) for message in messages]
    if Quirk.NO_RESULTS in quirk:
        messages = [histories.as_text(message) for message in messages]
    if Quirk.NO_CALLS in quirk:
        messages = [_calls_in_content(message, syntax) for message in messages]
    if Quirk.SYSTEM_AT_QUESTION in quirk and messages[-1].role != "user":
        messages = histories.merged(histories.late_system_as_user(messages, 0))
    if Quirk.PAIRED in quirk:
        messages = histories.calls_answered(messages)
    if Quirk.ONE_CALL in quirk:
        messages = histories.one_call_each(messages)
    if Quirk.USER_FIRST in quirk:
        messages = histories.user_first(messages)
    if Quirk.TOOLS_IN_SYSTEM in quirk and conversation.tools:
        at = int(messages[0].role == "system")
        messages = [*histories.merged([*messages[:at], _tool_list(conversation.tools)]), *messages[at:]]
    if Quirk.NO_SYSTEM in quirk:
        messages = histories.late_system_as_user(messages, 0)
    elif Quirk.ONE_SYSTEM in quirk:
        leading = histories.leading_system_count(messages)
        messages = [*histories.merged(messages[:leading]), *histories.late_system_as_user(messages[leading:], 0)]
    if Quirk.ALTERNATING in quirk:
        messages = histories.merged(messages)
    ids = _ids(messages, quirk)
    return [_adapted(_plain(message), quirk, ids) for message in messages]


def _calls_in_content(message: Message, syntax: Calls | None) -> Message:
    if not message.tool_calls:
        return message
    return replace(message, content=message.content + written(message.tool_calls, syntax), tool_calls=())


def _tool_list(tools: Sequence[Tool]) -> Message:
    entries = []
    for tool in tools:
        parameters = json.dumps(tool.parameters, ensure_ascii=False)
        entries.append(f"### {tool.name}\nDescription: {tool.description}\n\nParameters: {parameters}")
    return Message("system", "\n\n".join(["## Tools\nYou have access to the following tools:", *entries]))


def _plain(message: Message) -> dict[str, Any]:
    shaped: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.thinking:
        shaped["reasoning_content"] = shaped["thinking"] = message.thinking
    if message.tool_calls:
        shaped["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    if message.role == "tool":
        shaped.update(name=message.tool_name, tool_call_id=message.tool_call_id)
    return shaped


def _plain_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": msgspec.to_builtins(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _ids(messages: Sequence[Message], quirk: Quirk) -> dict[str, str]:
    calls = [call for message in messages for call in message.tool_calls]
    if Quirk.NAMED_IDS in quirk:
        return {call.id: f"functions.{call.name}:{number}" for number, call in enumerate(calls)}
    if Quirk.SHORT_IDS in quirk:
        ids = [call.id for call in calls] + [message.tool_call_id for message in messages if message.role == "tool"]
        return {id: hashlib.sha256(id.encode()).hexdigest()[:9] for id in ids}
    return {}


def _adapted(message: dict[str, Any], quirk: Quirk, ids: dict[str, str]) -> dict[str, Any]:
    calls = message.get("tool_calls", ())
    for call in calls:
        call["id"] = ids.get(call["id"], call["id"])
        if Quirk.TEXT_ARGUMENTS in quirk:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if message.get("tool_call_id") in ids:
        message["tool_call_id"] = ids[message["tool_call_id"]]
    if calls and Quirk.THINKING_ONLY in quirk and "thinking" in message and message["content"]:
        message.update(thinking=f"{message['thinking']}\n\n{message['content']}", content="")
    if Quirk.THINKING_ALWAYS in quirk and message["role"] == "assistant":
        message.setdefault("reasoning_content", "")
    if calls and Quirk.NULL_CONTENT in quirk:
        message["content"] = None
    elif Quirk.PARTS in quirk:
        message["content"] = _parts(message["content"])
    return message


def _parts(content: str) -> list[dict[str, str]]:
    """Each image is followed by its placeholder, which says which image it is."""
    first, *rest = PLACEHOLDER.split(content)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        parts += [{"type": "image"}, {"type": "text", "text": placeholder(int(number)) + text}]
    return parts
