"""Other shapes for a history that its template would refuse or cut. No shape loses any text."""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from pannier.chat.request import Message, ToolCall

ROLES = ("system", "user", "assistant", "tool")

_ALIASES = {"developer": "system", "model": "assistant", "ai": "assistant", "function": "tool", "ipython": "tool"}
_NO_QUESTION = Message("user")
_NO_ANSWER = Message("assistant", "OK.")  # some templates refuse an empty one
_NO_RESULT = "No result."

Messages = tuple[Message, ...]


def with_common_roles(messages: Sequence[Message], unread: Collection[str]) -> Messages:
    """Give the roles that the template does not read to their nearest kin, or else to the user."""
    return tuple(replace(m, role=_ALIASES.get(m.role, "user")) if m.role in unread else m for m in messages)


def late_system_as_user(messages: Sequence[Message], start: int) -> Messages:
    return (*messages[:start], *(replace(m, role="user") if m.role == "system" else m for m in messages[start:]))


def leading_system_count(messages: Sequence[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def merged(messages: Sequence[Message]) -> list[Message]:
    """Join neighbours of one role with a blank line. The results of tools stay apart."""
    result: list[Message] = []
    for role, neighbours in groupby(messages, key=lambda message: message.role):
        group = list(neighbours)
        if role == "tool" or len(group) == 1:
            result += group
        else:
            content = "\n\n".join(message.content for message in group if message.content)
            thinking = "\n\n".join(message.thinking for message in group if message.thinking)
            calls = tuple(call for message in group for call in message.tool_calls)
            result.append(Message(role, content, thinking, tool_calls=calls))
    return result


def alternatives(messages: Messages) -> Iterator[Messages]:
    """The least changed first."""
    yield one_call_each(messages)
    common = with_common_roles(messages, {message.role for message in messages} - set(ROLES))
    answered = calls_answered(late_system_as_user(common, leading_system_count(common)))
    yield _taking_turns(answered)
    yield _taking_turns(one_call_each(answered))
    yield _taking_turns([as_text(message) for message in answered])


def one_call_each(messages: Sequence[Message]) -> Messages:
    """Parallel calls become rounds of one call and its result."""
    shaped: list[Message] = []
    waiting: dict[str, ToolCall] = {}
    for index, message in enumerate(messages):
        if message.role == "tool" and message.tool_call_id in waiting:
            shaped += [Message("assistant", tool_calls=(waiting.pop(message.tool_call_id),)), message]
        elif len(message.tool_calls) > 1:
            results = [m.tool_call_id for m in messages[index + 1 : index + 2] if m.role == "tool"]
            first, *others = sorted(message.tool_calls, key=lambda call: call.id not in results)
            shaped += [Message("assistant", tool_calls=(call,)) for call in waiting.values()]
            shaped.append(replace(message, tool_calls=(first,)))
            waiting = {call.id: call for call in others}
            if len(waiting) < len(others):  # their ids repeat, so no result can be told from another
                shaped += [Message("assistant", tool_calls=(call,)) for call in others]
                waiting = {}
        else:
            if message.role != "tool":
                shaped += [Message("assistant", tool_calls=(call,)) for call in waiting.values()]
                waiting = {}
            shaped.append(message)
    return (*shaped, *(Message("assistant", tool_calls=(call,)) for call in waiting.values()))


def calls_answered(messages: Sequence[Message]) -> Messages:
    """An interrupted call gets a result, and a result of no call becomes the user's text."""
    shaped: list[Message] = []
    waiting: dict[str, str] = {}  # names by id
    for message in messages:
        if message.role != "tool":
            shaped += [Message("tool", _NO_RESULT, tool_name=name, tool_call_id=id) for id, name in waiting.items()]
            waiting = {call.id: call.name for call in message.tool_calls}
        elif waiting.pop(message.tool_call_id, None) is None:
            message = as_text(message)
        shaped.append(message)
    return tuple(shaped)


def user_first(messages: Sequence[Message]) -> Messages:
    start = leading_system_count(messages)
    if start == len(messages) or messages[start].role == "user":
        return tuple(messages)
    return (*messages[:start], _NO_QUESTION, *messages[start:])


def _taking_turns(messages: Sequence[Message]) -> Messages:
    """The user speaks first, and gets an answer before speaking again after a tool's result."""
    shaped: list[Message] = []
    for message in user_first(messages):
        if message.role == "user" and shaped and shaped[-1].role == "tool":
            shaped.append(_NO_ANSWER)
        shaped.append(message)
    return tuple(shaped)


def as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"Result of {message.tool_name or 'a tool'}:\n{message.content}")
    calls = (json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False) for c in message.tool_calls)
    return replace(message, content="\n".join(filter(None, (message.content, *calls))), tool_calls=())
