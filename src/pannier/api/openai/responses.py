"""/v1/responses: the request. Nothing is stored, so each one brings its whole conversation."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields
from pannier.api.answers import ask, whole
from pannier.api.http import Framing, Stream, json_reply, read
from pannier.api.openai import shared
from pannier.api.openai.response_writer import ResponseWriter
from pannier.chat.request import Message, Request, Tool, ToolCall
from pannier.errors import InvalidRequestError


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: shared.Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    output: shared.Content = ""
    summary: list[shared.ContentPart] = []
    encrypted_content: str = ""

    def message(self) -> Message:
        if self.type == "function_call":
            name = f"{self.namespace}.{self.name}" if self.namespace else self.name
            return Message("assistant", tool_calls=(ToolCall(name, shared.arguments(self.arguments), self.call_id),))
        if self.type == "function_call_output":
            return fields.message("tool", shared.parts(self.output), tool_call_id=self.call_id)
        if self.type == "reasoning":
            readable = fields.message("assistant", shared.parts(self.content or self.summary))
            return Message("assistant", thinking=self.encrypted_content or readable.content)
        return fields.message(fields.role(self.role), shared.parts(self.content))


class _Function(Struct):
    name: str
    type: Literal["function"] = "function"
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class _Tool(Struct, omit_defaults=True):
    type: Literal["function", "namespace"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None
    tools: list[_Function] = []

    def flattened(self) -> list[Tool]:
        if self.type == "function":
            return [Tool(self.name, self.description, self.parameters)]
        return [Tool(f"{self.name}.{each.name}", each.description, each.parameters) for each in self.tools]


class _Text(Struct):
    format: shared.Format = field(default_factory=shared.Format)
    verbosity: Literal["medium"] = "medium"


class ResponseBody(shared.Sampled):
    input: str | list[_Item] = ""
    instructions: str | None = None
    max_output_tokens: fields.Positive | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: fields.Choice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: shared.Reasoning = field(default_factory=shared.Reasoning)
    thinking_budget: fields.Count | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: tuple[str, ...] = ()
    top_logprobs: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    context_management: Any = None

    def request(self) -> Request:
        if self.previous_response_id or self.conversation:
            raise InvalidRequestError("the server stores no responses; send the whole conversation in `input`")
        fields.refuse(prompt=self.prompt, background=self.background, context_management=self.context_management)
        if not self.input:
            raise InvalidRequestError("input is empty; give a string or an array of items")
        strict = any(tool.strict or any(each.strict for each in tool.tools) for tool in self.tools)
        return self._request(
            fields.conversation(self._messages()),
            self.max_output_tokens,
            tools=tuple(tool for each in self.tools for tool in each.flattened()),
            tool_choice=fields.tool_choice(self.tool_choice, parallel=self.parallel_tool_calls, strict=strict),
            schema=self.text.format.constraint(),
            think=fields.think(self.reasoning.effort),
            thinking_budget=self.thinking_budget,
            top_logprobs=fields.top_logprobs("message.output_text.logprobs" in self.include, self.top_logprobs),
            truncate=self.truncation == "auto",
        )

    def _messages(self) -> Iterator[Message]:
        if self.instructions:
            yield Message("system", self.instructions)
        items = [_Item(content=self.input)] if isinstance(self.input, str) else self.input
        for role, run in groupby((item.message() for item in items), key=lambda message: message.role):
            messages = list(run)
            yield from [_one_turn(messages)] if role == "assistant" else messages

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        same = ["model", "instructions", "max_output_tokens", "tools", "parallel_tool_calls", "reasoning"]
        same += ["temperature", "top_p", "top_logprobs", "truncation", "metadata"]
        choice, format = self.tool_choice, self.text.format
        schema = {"name": format.name, "schema": format.constraint()} if format.type == "json_schema" else {}
        named = None if isinstance(choice, str) else {"type": "function", "name": fields.tool_choice(choice).name}
        echoed = {name: getattr(self, name) for name in same}
        return echoed | {"tool_choice": named or choice, "text": {"format": {"type": format.type, **schema}}}


def _one_turn(run: list[Message]) -> Message:
    """Reasoning, text and calls are items of their own here, but one turn to a model."""
    return Message(
        "assistant",
        "\n".join(each.content for each in run if each.content),
        "\n".join(each.thinking for each in run if each.thinking),
        tuple(image for each in run for image in each.images),
        tuple(call for each in run for call in each.tool_calls),
    )


async def create(http: HttpRequest) -> Response:
    body = await read(http, ResponseBody)
    events = ask(http, body.request())
    writer = ResponseWriter(body.echo(), {tool.name for tool in body.tools if tool.type == "namespace"})
    if body.stream:
        return Stream(writer.stream(events), Framing(b"text/event-stream", writer.failed, shared.HEARTBEAT))
    return json_reply(writer.whole(*await whole(events)))
