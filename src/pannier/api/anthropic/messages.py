"""/v1/messages: the request."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields, tools
from pannier.api.answers import admit, ask, thinking_if_able, whole
from pannier.api.anthropic.message_writer import FRAMING, MessageWriter
from pannier.api.body import encode
from pannier.api.http import Stream, backend, json_reply, read
from pannier.chat.request import Message, Request, ThinkLevel, ToolCall
from pannier.errors import InvalidRequestError


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str = ""
    data: str = ""
    content: str | list[_Text] = ""


class _Piece(Struct):
    type: str = ""
    text: str = ""
    source: _Source | str = ""  # a search result's is its address
    title: str = ""
    content: Any = None  # of a search result, or the summary of a compaction
    tool_name: str = ""

    def readable(self) -> fields.Part | None:
        source = self.source if isinstance(self.source, _Source) else _Source()
        match self.type, source.type:
            case "text", _:
                return self.text
            case "", _ if self.text:
                return self.text
            case "image", "base64":
                return fields.media(source.data)
            case "document", "text":
                return source.data
            case "document", "content":
                return (
                    source.content
                    if isinstance(source.content, str)
                    else "\n".join(each.text for each in source.content)
                )
            case "tool_reference", _:
                return f"The tool {self.tool_name} is available.\n"
            case "compaction", _ if isinstance(self.content, str):
                return self.content
            case "search_result", _:
                return encode({"title": self.title, "source": self.source, "content": self.content}).decode()
        return None

    def part(self) -> fields.Part:
        if (part := self.readable()) is None:
            raise InvalidRequestError(
                f"this server cannot read a block of type {self.type[:40]!r} as it is given; "
                "send text, a text document or a base64 image"
            )
        return part

    def part_of_result(self) -> fields.Part:
        with suppress(InvalidRequestError):
            return self.part()
        return fields.unreadable_result(self.type)


class _Block(_Piece):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: str | list[str | _Piece] | dict[str, Any] = ""
    is_error: bool = False

    @property
    def is_content(self) -> bool:
        """Thinking and calls have places of their own, and Anthropic's own tools leave only a record."""
        return not self.type.endswith(("thinking", "tool_use", "tool_result"))

    def result(self) -> Message:
        flag = ["Error: "] if self.is_error else []  # no template has a place for the flag
        if isinstance(self.content, list):
            parts = [each if isinstance(each, str) else each.part_of_result() for each in self.content]
        else:
            parts = [self.content if isinstance(self.content, str) else encode(self.content).decode()]
        return fields.message("tool", [*flag, *parts], tool_call_id=self.tool_use_id)

    def call(self) -> ToolCall:
        return ToolCall(self.name, tools.past_arguments(self.input), self.id)


def _parts(content: str | Sequence[_Piece]) -> list[fields.Part]:
    return [content] if isinstance(content, str) else [each.part() for each in content]


class _Turn(Struct):
    role: str = "user"
    content: str | list[_Block] = ""

    def messages(self) -> Iterator[Message]:
        """A turn's tool results are messages of their own, ahead of the rest."""
        blocks = [_Block("text", self.content)] if isinstance(self.content, str) else self.content
        yield from (block.result() for block in blocks if block.type == "tool_result")
        rest = [block for block in blocks if block.type != "tool_result"]
        if rest or not blocks:
            yield fields.message(
                fields.role(self.role),
                _parts([block for block in rest if block.is_content]),
                thinking="".join(block.thinking for block in rest if block.type == "thinking"),
                tool_calls=tuple(each.call() for each in rest if each.type == "tool_use"),
            )


class _Tool(Struct):
    name: str = ""
    type: str = "custom"
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False

    def offered(self) -> tools.Offered:
        """Only Anthropic's models know what its own tools take."""
        type = "function" if self.input_schema or self.type == "custom" else self.type
        return tools.Offered(self.name, self.description, self.input_schema, self.strict, type=type)


class _Choice(Struct):
    type: Literal["auto", "any", "required", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def offer(self, offered: Sequence[_Tool]) -> tools.Offer:
        choice = tools.NamedChoice(self.name, type="function") if self.type == "tool" else self.type
        return tools.offer([each.offered() for each in offered], choice, parallel=not self.disable_parallel_tool_use)


class _Thinking(Struct):
    type: str = "enabled"
    budget_tokens: int | None = None
    display: str = "summarized"


class _Format(Struct):
    type: Literal["json_schema", "json_object", "text"] = "text"
    schema: dict[str, Any] | None = None

    def constraint(self) -> dict[str, Any] | None:
        return fields.ANY_OBJECT if self.schema is None and self.type != "text" else self.schema


class _Output(Struct):
    effort: fields.Effort | None = None
    format: _Format | None = None


class MessagesBody(Struct):
    model: str = ""
    messages: list[_Turn] = []
    system: str | list[_Piece] = ""
    max_tokens: int | None = None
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
    chat_template_kwargs: dict[str, Any] = {}
    options: dict[str, Any] = {}
    keep_alive: fields.KeepAlive = None

    def request(self) -> Request:
        if not self.messages:
            raise InvalidRequestError("messages is empty; give at least one")
        system = [fields.message("system", _parts(self.system))] if self.system else []
        think, offer = self._think(), self.tool_choice.offer(self.tools)
        format = self.output_config.format or self.output_format
        return Request(
            self.model,
            fields.conversation([*system, *(message for turn in self.messages for message in turn.messages())]),
            self._options(),
            fields.keep_alive_s(self.keep_alive),
            tools=offer.tools,
            tool_choice=offer.choice,
            schema=format.constraint() if format else None,
            think=think,
            thinking_budget=fields.thinking_budget(self.thinking.budget_tokens) if self.thinking and think else None,
            template_variables=self.chat_template_kwargs,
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
        said = fields.think(self.output_config.effort, fields.thinking_in(self.chat_template_kwargs))
        return self.thinking is not None if said is None else said


async def create(http: HttpRequest) -> Response:
    body = await read(http, MessagesBody)
    if (body.max_tokens or 0) < 1:
        raise InvalidRequestError("max_tokens is required; give the most tokens that the answer may have, 1 or more")
    events = ask(http, await thinking_if_able(http, body.request()))
    writer = MessageWriter(body.model, shows_thinking=not body.thinking or body.thinking.display != "omitted")
    return Stream(writer.stream(events), FRAMING) if body.stream else json_reply(writer.whole(*await whole(events)))


async def count_tokens(http: HttpRequest) -> Response:
    request = await thinking_if_able(http, (await read(http, MessagesBody)).request())
    request = replace(request, caller=admit(http, request.model))
    return json_reply({"input_tokens": await backend(http).service.count_tokens(request)})
