"""Turns what a request says into the messages that a template gets."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from pannier.chat import budget
from pannier.chat.placeholders import placeholder
from pannier.chat.request import Completion, Message, Tool, ToolCall
from pannier.chat.templates.histories import leading_system_count
from pannier.errors import InvalidRequestError
from pannier.store.model import StoredModel

_CHARS_PER_MESSAGE = 64  # stands for the markup around one
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


class _StoredFunction(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class _StoredCall(msgspec.Struct):
    function: _StoredFunction


class _StoredMessage(msgspec.Struct):
    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[bytes, ...] | None = None
    tool_calls: tuple[_StoredCall, ...] | None = None
    tool_name: str = ""


def of_chat(messages: Sequence[Message], model: StoredModel) -> list[Message]:
    """The request's opening system text or else the model's, the model's messages, then the rest of the request's."""
    start = leading_system_count(messages)
    system = messages[:start] or ([Message("system", model.system)] if model.system else [])
    chat = _with_call_ids([*system, *_stored(model), *messages[start:]])
    if model.config.model_family == "qwen3" or model.parsed_name.model == "deepseek-r1":
        return _without_old_thoughts(chat)
    return chat


def of_completion(completion: Completion, model: StoredModel) -> list[Message]:
    text = completion.system or model.system
    system = [Message("system", text)] if text else []
    stored = [] if completion.context else _with_call_ids(_stored(model))
    return [*system, *stored, Message("user", completion.prompt, images=completion.images)]


def lift_media(messages: Sequence[Message]) -> tuple[tuple[Message, ...], list[bytes]]:
    """Return the messages with a placeholder for each image or clip, and the files by their numbers."""
    lifted: list[Message] = []
    files: list[bytes] = []
    for message in messages:
        if message.images:
            marks = [placeholder(len(files) + number) for number in range(len(message.images))]
            first, *rest = message.content.split("[img]", len(marks))
            inside = "".join(mark + text for mark, text in zip(marks, rest, strict=False))
            files += message.images
            message = replace(message, content="".join(marks[len(rest) :]) + first + inside, images=())
        lifted.append(message)
    return tuple(lifted), files


def size(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
    """Roughly, in characters."""
    total = len(msgspec.json.encode(tools)) if tools else 0
    for message in messages:
        total += _CHARS_PER_MESSAGE + len(message.content) + len(message.thinking)
        if message.tool_calls:
            total += len(msgspec.json.encode(message.tool_calls))
    return total


def _stored(model: StoredModel) -> list[Message]:
    if not model.messages:
        return []
    try:
        stored = msgspec.convert(model.messages, list[_StoredMessage])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the model's messages are malformed ({error}); create the model again") from None
    return [_from_stored(message) for message in stored]


def _from_stored(message: _StoredMessage) -> Message:
    role = message.role.lower()
    calls = tuple(ToolCall(call.function.name, call.function.arguments) for call in message.tool_calls or ())
    return Message(role, message.content, message.thinking, message.images or (), calls, message.tool_name)


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Give every call an id, and every result the id and name of its call: clients send either, or neither."""
    linked: list[Message] = []
    unanswered: dict[str, str] = {}  # names by id
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = [replace(call, id=call.id or f"call_{index}_{n}") for n, call in enumerate(message.tool_calls)]
            unanswered = {call.id: call.name for call in calls}
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool":
            budget.check_time()  # a result that fits no call is compared with them all
            fitting = (id for id, name in unanswered.items() if message.tool_name in ("", name))
            id = message.tool_call_id or next(fitting, f"call_{index}")
            name = unanswered.pop(id, "")
            message = replace(message, tool_call_id=id, tool_name=message.tool_name or name)
        linked.append(message)
    return linked


def _without_old_thoughts(messages: list[Message]) -> list[Message]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages[:last_user]):
        if message.role == "assistant" and (thought := _LEADING_THOUGHT.match(message.content)):
            messages[index] = replace(message, content=message.content[thought.end() :])
    return messages
