"""A conversation to the text of a prompt, with the places at which later prompts will part from it."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from pannier.chat.placeholders import PLACEHOLDER
from pannier.chat.request import Message, ToolCall
from pannier.chat.templates import histories
from pannier.chat.templates.interface import Conversation, Template
from pannier.engine.ipc.work import Media
from pannier.errors import InvalidRequestError

_UNKNOWN = f"\u2603{secrets.token_hex(8)}"  # text that no conversation holds, and that starts as few texts do
_MARKUP = re.compile(r"[<>\[\]]|^\W*(assistant|model|user|human|response|bot|ai)\W*$", re.IGNORECASE)
_COMPARED_ROLES = re.compile(
    r"""[Rr]ole["'\]\[\d: )]{0,12}(?:\| *lower *)?(?:==|in)? *[\[(]?((?: *["'][\w-]+["'],?)+)"""
)


class Rendered(Struct, frozen=True):
    text: str
    marks: tuple[int, ...] = ()  # offsets into the text
    continuing: bool = False  # the text ends inside the answer


def render(template: Template, conversation: Conversation, *, with_marks: bool, may_continue: bool = True) -> Rendered:
    """A history that the template refuses is reshaped. A final message from the assistant is left open."""
    *earlier, last = conversation.messages
    if earlier and last.role == "assistant" and not last.content and not last.tool_calls:
        conversation = replace(conversation, messages=tuple(earlier))
    conversation = _with_read_roles(template, conversation)
    try:
        return _render(template, conversation, with_marks, may_continue)
    except InvalidRequestError:
        for messages in histories.alternatives(conversation.messages):
            if messages != conversation.messages:
                with suppress(InvalidRequestError):
                    return _render(template, replace(conversation, messages=messages), with_marks, may_continue)
        raise


def _render(template: Template, conversation: Conversation, with_marks: bool, may_continue: bool) -> Rendered:
    last = conversation.messages[-1]
    spoke_last = last.role == "assistant" and not last.tool_calls
    left_open = _left_open(template, conversation) if spoke_last and may_continue and not template.continues else None
    text = template.render(conversation) if left_open is None else left_open
    continuing = left_open is not None or (spoke_last and text.rstrip().endswith(last.content.rstrip()))
    return Rendered(text, _marks(template, conversation, text) if with_marks else (), continuing)


def _left_open(template: Template, conversation: Conversation) -> str | None:
    """The text to the end of the last message, unless the template has more to say: a guard model asks about it."""
    *earlier, last = conversation.messages
    tagged = replace(conversation, messages=(*earlier, replace(last, content=last.content + _UNKNOWN)))
    text, found, rest = template.render(tagged, open_answer=False).partition(_UNKNOWN)
    if not found or not all(map(_is_markup, rest.split())):
        return None
    # Some ordinary templates open an answer with words, but none with a question.
    return None if "?" in template.render(tagged).partition(_UNKNOWN)[2] else text


def _is_markup(word: str) -> bool:
    return bool(_MARKUP.search(word)) or not any(map(str.isalpha, word))


def _with_read_roles(template: Template, conversation: Conversation) -> Conversation:
    """Rename the roles whose text the template would leave out or refuse: its own ones, or a system's all alone."""
    messages = conversation.messages
    roles = {message.role for message in messages}
    if roles == {"system"}:
        unread = _unshown(template, conversation, ["system"])
        return replace(conversation, messages=histories.late_system_as_user(messages, 0)) if unread else conversation
    # A role that the template looks for may be an instruction to it, whose text is not meant to be shown.
    others = roles - set(histories.ROLES)
    own = list(others - _compared_roles(template.source)) if others else []
    unread = _unshown(template, conversation, own) if own else set()
    return replace(conversation, messages=histories.with_common_roles(messages, unread)) if unread else conversation


def _compared_roles(source: str) -> set[str]:
    return set(re.findall(r"[\w-]+", " ".join(_COMPARED_ROLES.findall(source))))


def _unshown(template: Template, conversation: Conversation, roles: Sequence[str]) -> set[str]:
    tags = {role: f"{_UNKNOWN}{number}." for number, role in enumerate(roles)}
    tagged = tuple(replace(m, content=tags[m.role]) if m.role in tags else m for m in conversation.messages)
    shown = set()
    with suppress(InvalidRequestError):
        shown = set(re.findall(rf"{_UNKNOWN}\d+\.", template.render(replace(conversation, messages=tagged))))
    return {role for role, tag in tags.items() if tag not in shown}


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
    preamble = histories.leading_system_count(messages)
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
