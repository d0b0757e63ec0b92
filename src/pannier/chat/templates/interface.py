"""What a template is given."""

from typing import Any, Protocol

from msgspec import Struct

from pannier.chat.request import Message, ThinkLevel, Tool
from pannier.chat.templates.levels import Levels


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]  # their images and audio are placeholders in the content
    tools: tuple[Tool, ...] = ()
    think: bool | ThinkLevel | None = None  # None: the model cannot think, and the request did not say
    variables: dict[str, Any] = {}  # the request's own


class Template(Protocol):
    source: str
    levels: Levels
    continues: bool  # it leaves a final assistant message open by itself, if it means to

    def render(self, conversation: Conversation, *, open_answer: bool = True) -> str:
        """The conversation as the model was trained to see it, ending with the start of its next answer."""
