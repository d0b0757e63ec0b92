"""What a template is given."""

from typing import Protocol

from msgspec import Struct

from pannier.chat.request import Message, ThinkLevel, Tool


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]  # their images are placeholders in the content
    tools: tuple[Tool, ...] = ()
    think: bool | ThinkLevel | None = None  # None: the model cannot think, and the request did not say


class Template(Protocol):
    def render(self, conversation: Conversation, *, open_answer: bool = True) -> str:
        """The conversation as the model was trained to see it, ending with the start of its next answer."""
