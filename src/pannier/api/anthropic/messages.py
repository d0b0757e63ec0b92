"""/v1/messages: the request."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields
from pannier.api.answers import ask, whole
from pannier.api.anthropic.message_writer import FRAMING, MessageWriter
from pannier.api.http import Stream, backend, json_reply, read
from pannier.chat import budget
from pannier.chat.capabilities import capabilities
from pannier.chat.request import Message, Request, ThinkLevel, Tool, ToolCall, ToolChoice
from pannier.errors import InvalidRequestError


class _Source(Struct):
    type: str
    data: str = ""


class _Piece(Struct):
    type: str
    text: str = ""
    source: _Source | None = None

    def part(self) -> fields.Part:
        kinds = (self.type, self.source and self.source.type)
        if self.type == "text":
            return self.text
        if self.source and kinds == ("image", "base64"):
            return fields.image(self.source.data)
        if self.source and kinds == ("document", "text"):
            return self.source.data
        raise InvalidRequestError(
            f"this block of type {self.type[:40]!r} is not supported; send text, a text document or a base64 image"
        )


class _Block(_Piece):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[_Piece] = ""
    is_error: bool = False

    def result(self) -> Message:
        flag = ["Error: "] if self.is_error else []  # no template has a place for the flag
        return fields.message("tool", [*flag, *_parts(self.content)], tool_call_id=self.tool_use_id)


def _parts(content: str | Sequence[_Piece]) -> list[fields.Part]:
    return [content] if isinstance(content, str) else [each.part() for each in content]


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def messages(self) -> Iterator[Message]:
        """A turn's tool results are messages of their own, ahead of the rest."""
        blocks = [_Block("text", self.content)] if isinstance(self.content, str) else self.content
        yield from (block.result() for block in blocks if block.type == "tool_result")
        rest = [block for block in blocks if block.type != "tool_result"]
        if rest or not blocks:
            yield fields.message(
                self.role,
                _parts([block for block in rest if block.type not in ("thinking", "redacted_thinking", "tool_use")]),
                thinking="".join(block.thinking for block in rest if block.type == "thinking"),
                tool_calls=tuple(ToolCall(each.name, each.input, each.id) for each in rest if each.type == "tool_use"),
            )


class _Tool(Struct):
    name: str
    type: Literal["custom"] = "custom"
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self, *, strict: bool) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return fields.tool_choice(fields.NamedChoice(name=self.name), parallel=parallel)
        return fields.tool_choice("required" if self.type == "any" else self.type, parallel=parallel, strict=strict)


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: fields.Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct):
    effort: fields.Effort | None = None
    format: _Format | None = None


class MessagesBody(Struct):
    model: str = ""
    messages: list[_Turn] = []
    system: str | list[_Piece] = ""
    max_tokens: fields.Positive | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = []
    tool_choice: _Choice = field(default_factory=_Choice)
    thinking: _Thinking | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None
    options: dict[str, Any] = {}
    keep_alive: fields.KeepAlive = None
    container: Any = None
    mcp_servers: Any = None

    def request(self, *, can_think: bool) -> Request:
        fields.refuse(container=self.container, mcp_servers=self.mcp_servers)
        if not self.messages:
            raise InvalidRequestError("messages is empty; give at least one")
        system = [fields.message("system", _parts(self.system))] if self.system else []
        # Agents ask every model to think, so one that cannot is not refused. Its reply has no thinking block.
        think = self._think() if can_think else False
        format = self.output_config.format or self.output_format
        return Request(
            self.model,
            fields.conversation([*system, *(message for turn in self.messages for message in turn.messages())]),
            self._options(),
            fields.keep_alive_s(self.keep_alive),
            tools=tuple(Tool(each.name, each.description, each.input_schema) for each in self.tools),
            tool_choice=self.tool_choice.choice(strict=any(each.strict for each in self.tools)),
            schema=format.schema if format else None,
            think=think,
            thinking_budget=self.thinking.budget_tokens if self.thinking and think else None,
            truncate=False,
        )

    def _options(self) -> dict[str, Any]:
        return fields.options(
            self.options,
            num_predict=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences,
        )

    def _think(self) -> bool | ThinkLevel:
        """Off unless asked for, as at Anthropic: programs take the first block for the text."""
        if self.thinking and self.thinking.type == "disabled":
            return False
        return fields.think(self.output_config.effort) or self.thinking is not None


async def create(http: HttpRequest) -> Response:
    body = await read(http, MessagesBody)
    if body.max_tokens is None:
        raise InvalidRequestError("max_tokens is required")
    events = ask(http, await _request(http, body))
    writer = MessageWriter(body.model, shows_thinking=not body.thinking or body.thinking.display != "omitted")
    return Stream(writer.stream(events), FRAMING) if body.stream else json_reply(writer.whole(*await whole(events)))


async def count_tokens(http: HttpRequest) -> Response:
    request = await _request(http, await read(http, MessagesBody))
    return json_reply({"input_tokens": await backend(http).service.count_tokens(request)})


async def _request(http: HttpRequest, body: MessagesBody) -> Request:
    parts = backend(http)
    able = await budget.run(partial(capabilities, parts.store.get(body.model), parts.settings))
    return body.request(can_think="thinking" in able)
