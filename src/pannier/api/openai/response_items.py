"""/v1/responses: the items of a conversation, as messages."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from pannier.api import body, fields, tools
from pannier.api.openai import shared
from pannier.chat.request import Message, ToolCall
from pannier.errors import InvalidRequestError

_CONTENT_TYPES = ("text", "image", "image_url", "audio", "file", "video")
_SEALED = "gAAAA"  # how OpenAI's own encrypted content begins
_SUMMARY_OPENING = "The conversation so far was replaced by this summary:\n\n"


class Summary(Struct):
    """The `encrypted_content` of a compaction, which is plain JSON."""

    summary: str


class Item(Struct, omit_defaults=True):
    type: str = ""
    id: str = ""
    role: str = ""
    content: shared.Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: str = ""  # of a custom tool
    action: Any = None  # of a shell
    operation: Any = None  # of a patch
    output: Any = ""
    summary: list[shared.ContentPart] = []
    encrypted_content: str = ""
    offered: list[tools.Offered] = msgspec.field(default_factory=list, name="tools")

    @property
    def is_reference(self) -> bool:
        return bool(self.id) and (self.type == "item_reference" or not (self.type or self.role or self.content))

    @property
    def added_tools(self) -> list[tools.Offered]:
        """Those that join in mid-conversation."""
        return self.offered if self.type in ("additional_tools", "tool_search_output") else []

    def message(self) -> Message | None:
        """None for what only records a provider's own work, such as a web search."""
        if self.type == "item_reference":
            raise InvalidRequestError("an item_reference has no `id`; add it, or send the item itself")
        if self.type == "reasoning":
            readable = fields.message("assistant", shared.parts(self.content or self.summary)).content
            sealed = self.encrypted_content.startswith(_SEALED)
            return Message("assistant", thinking=readable if sealed else self.encrypted_content or readable)
        if self.type in ("compaction", "compaction_summary"):
            return Message("user", _SUMMARY_OPENING + self._summary())
        if self.type == "function_call" or (self.call_id and self.type.endswith("_call")):
            return Message("assistant", tool_calls=(self._call(),))
        if self.type == "function_call_output" or (self.call_id and self.type.endswith("_output")):
            return fields.message("tool", self._result(), tool_call_id=self.call_id)
        if self.type in ("", "message") or self.content:
            return fields.message(fields.role(self.role), shared.parts(self.content))
        return None

    def _call(self) -> ToolCall:
        name = tools.qualified(self.namespace, self.name or self.type.removesuffix("_call"))
        given = {"input": self.input} if self.type == "custom_tool_call" else self.arguments or self.action
        return ToolCall(name, tools.past_arguments(given or self.operation), self.call_id)

    def _result(self) -> list[fields.Part]:
        match self.output:
            case "":
                return [", ".join(each.fields.name for each in self.added_tools)]
            case list(runs) if self.type == "shell_call_output" and all(map(_is_run, runs)):
                return [f"{run['stdout'] or ''}{run.get('stderr') or ''}" for run in runs]
            case list(parts) if all(map(_is_content, parts)):
                return shared.parts(body.convert(parts, list[shared.ContentPart]), of_result=True)
        return [self.output if isinstance(self.output, str) else body.encode(self.output).decode()]

    def _summary(self) -> str:
        try:
            return msgspec.json.decode(self.encrypted_content, type=Summary).summary
        except msgspec.DecodeError, RecursionError:
            raise InvalidRequestError(
                "a compaction item was made by another server and cannot be read here; "
                "send the conversation that it stands for, or start a new one"
            ) from None


def _is_run(given: Any) -> bool:
    return isinstance(given, dict) and "stdout" in given


def _is_content(given: Any) -> bool:
    """As opposed to a tool's own JSON."""
    match given:
        case {"type": str(kind)}:
            return kind.removeprefix("input_").removeprefix("output_") in _CONTENT_TYPES
        case {"text": str(), **others}:
            return not others
    return False


def messages(items: Iterable[Item]) -> Iterator[Message]:
    for role, run in groupby(filter(None, (item.message() for item in items)), key=lambda message: message.role):
        turns = list(run)
        yield from [_one_turn(turns)] if role == "assistant" else turns


def _one_turn(run: list[Message]) -> Message:
    """Reasoning, text and calls are items of their own here, but one turn to a model."""
    return Message(
        "assistant",
        "\n".join(each.content for each in run if each.content),
        "\n".join(each.thinking for each in run if each.thinking),
        tuple(image for each in run for image in each.images),
        tuple(call for each in run for call in each.tool_calls),
    )
