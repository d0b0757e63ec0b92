"""A conversation to the text of a prompt, with the places at which later prompts will part from it."""

import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from pannier.chat.images import PLACEHOLDER
from pannier.chat.request import Message, ToolCall
from pannier.chat.templates.interface import Conversation, Template
from pannier.engine.ipc.work import Media
from pannier.errors import InvalidRequestError

_UNKNOWN = f"\u2603{secrets.token_hex(8)}"  # text that no conversation holds, and that starts as few texts do


class Rendered(Struct, frozen=True):
    text: str
    marks: tuple[int, ...] = ()  # offsets into the text
    continuing: bool = False  # the text ends inside the answer


def render(template: Template, conversation: Conversation, *, with_marks: bool) -> Rendered:
    """A final message from the assistant is left open, for the model to continue."""
    *earlier, last = conversation.messages
    continuing = last.role == "assistant" and not last.tool_calls
    if continuing and not last.content and earlier:
        return render(template, replace(conversation, messages=tuple(earlier)), with_marks=with_marks)
    if continuing:
        messages = (*earlier, replace(last, content=last.content + _UNKNOWN))
        text, found, _ = template.render(replace(conversation, messages=messages), open_answer=False).partition(
            _UNKNOWN
        )
        if not found:
            raise InvalidRequestError("the model's template cannot continue an assistant message; end with a user's")
    else:
        text = template.render(conversation)
    return Rendered(text, _marks(template, conversation, text) if with_marks else (), continuing)


def _marks(template: Template, conversation: Conversation, text: str) -> tuple[int, ...]:
    """Templates rewrite earlier turns (they drop old thinking), so only rendering shows what will stay the same."""
    marks = set()
    for messages in _likely_next(conversation):
        with suppress(InvalidRequestError):
            other = template.render(replace(conversation, messages=messages))
            # Space at the end may join what follows it in one token.
            marks.add(len(text[: _shared_length(text, other)].rstrip()))
    return tuple(sorted(marks - {0}))


def _likely_next(conversation: Conversation) -> Iterator[tuple[Message, ...]]:
    messages, question = conversation.messages, Message("user", _UNKNOWN)
    preamble = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if preamble or conversation.tools:
        yield (*messages[:preamble], question)
    yield (*messages, Message("assistant", _UNKNOWN), question)
    if conversation.tools:
        name = conversation.tools[0].name
        call = Message("assistant", tool_calls=(ToolCall(name, {}, "call_next"),))
        yield (*messages, call, Message("tool", _UNKNOWN, tool_name=name, tool_call_id="call_next"))


def _shared_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))


def parts(rendered: Rendered, media: Sequence[Media]) -> tuple[list[str | Media], list[int]]:
    """The text with its media in their places, and the marks as offsets into the text alone."""
    if not media:
        return [rendered.text], list(rendered.marks)
    pieces = PLACEHOLDER.split(rendered.text)
    mixed = [media[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]
    marks = [len(PLACEHOLDER.sub("", rendered.text[:mark])) for mark in rendered.marks]
    return [part for part in mixed if part != ""], marks


def check_media_shown(messages: Sequence[Message], text: str) -> None:
    sent = {number for message in messages for number in PLACEHOLDER.findall(message.content)}
    if missing := sent - set(PLACEHOLDER.findall(text)):
        raise InvalidRequestError(
            f"the model's template leaves out the message with image or audio {min(map(int, missing)) + 1}; "
            "put it in a user's message"
        )
