"""/v1/chat/completions."""

from typing import Any

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields, tools
from pannier.api.answers import thinking_if_able
from pannier.api.body import encode
from pannier.api.http import read
from pannier.api.openai import choices, shared
from pannier.chat.request import Delta, Done, Message, Request, ToolCall
from pannier.errors import InvalidRequestError


class _Called(Struct):
    name: str = ""
    arguments: Any = None
    input: str | None = None  # of a custom tool

    def call(self, id: str = "") -> ToolCall:
        return ToolCall(
            self.name, tools.past_arguments(self.arguments) if self.input is None else {"input": self.input}, id
        )


class _Call(Struct):
    function: _Called = field(default_factory=_Called)
    custom: _Called | None = None
    id: str = ""


class _Message(Struct):
    role: str = "user"
    content: shared.Content = ""
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""
    function_call: _Called | None = None

    def message(self) -> Message:
        role = fields.role(self.role)
        calls = [(each.custom or each.function).call(each.id) for each in self.tool_calls]
        if not calls and self.function_call and self.function_call.name:
            calls = [self.function_call.call()]
        return fields.message(
            role,
            shared.parts(self.content or self.refusal, of_result=role == "tool"),
            "\n",
            thinking=self.reasoning or self.reasoning_content,
            tool_calls=tuple(calls),
            tool_name=self.name if role == "tool" else "",
            tool_call_id=self.tool_call_id,
        )


class ChatBody(choices.Choosing):
    messages: tuple[_Message, ...] = ()
    max_completion_tokens: int | None = None
    offered: tuple[tools.Offered, ...] = field(default=(), name="tools")
    tool_choice: tools.Choice = "auto"
    parallel_tool_calls: bool = True
    functions: tuple[tools.Offered, ...] = ()  # the older spelling, which allows one call
    function_call: tools.Choice = "auto"
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning: shared.Reasoning = field(default_factory=shared.Reasoning)
    reasoning_effort: fields.Effort | None = None
    thinking_budget: int | None = None
    modalities: tuple[str, ...] = ()

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.offered

    def offer(self) -> tools.Offer:
        if self.uses_functions:
            return tools.offer(self.functions, self.function_call, parallel=False)
        return tools.offer(self.offered, self.tool_choice, parallel=self.parallel_tool_calls)

    def request(self) -> Request:
        if not self.messages:
            raise InvalidRequestError("messages is empty; give at least one")
        fields.refuse("models here answer only in text", modalities=set(self.modalities) - {"text"})
        offer = self.offer()
        return self._request(
            fields.conversation(each.message() for each in self.messages),
            self.max_completion_tokens or self.max_tokens,
            tools=offer.tools,
            tool_choice=offer.choice,
            schema=self._schema(self.response_format),
            think=self._think(self.reasoning.effort, self.reasoning_effort),
            thinking_budget=fields.thinking_budget(self.thinking_budget),
            top_logprobs=fields.top_logprobs(self.logprobs, self.top_logprobs),
            truncate=False,
        )


class _Writer(choices.Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, custom: frozenset[str], *, uses_functions: bool) -> None:
        self._custom, self._uses_functions = custom, uses_functions
        self._calls = 0
        self._introduced = False

    def whole(self, delta: Delta, done: Done) -> dict[str, Any]:
        choice = self.chunk(delta, done)
        choice["message"] = {"content": ""} | choice.pop("delta")
        return choice

    def chunk(self, delta: Delta, done: Done | None = None) -> dict[str, Any]:
        change: dict[str, Any] = {}
        if not self._introduced:
            self._introduced = True
            change["role"] = "assistant"
        if delta.content or not done:
            change["content"] = delta.content
        if delta.thinking:
            change["reasoning"] = delta.thinking
        key = "function_call" if self._uses_functions else "tool_calls"
        if calls := list(map(self._call, delta.tool_calls)):
            change[key] = calls[0]["function"] if self._uses_functions else calls
        reason = done and (key if self._calls and done.reason == "stop" else done.reason)
        choice: dict[str, Any] = {"delta": change, "finish_reason": reason}
        if delta.logprobs:
            choice["logprobs"] = {"content": fields.logprobs(delta.logprobs)}
        return choice

    def _call(self, call: ToolCall) -> dict[str, Any]:
        self._calls += 1
        head = {"id": call.id, "index": self._calls - 1}
        if call.name in self._custom:
            return head | {"type": "custom", "custom": {"name": call.name, "input": tools.text_input(call)}}
        return head | {
            "type": "function",
            "function": {"name": call.name, "arguments": encode(call.arguments).decode()},
        }


async def create(http: HttpRequest) -> Response:
    body = await read(http, ChatBody)
    request, custom = await thinking_if_able(http, body.request()), body.offer().custom
    return await choices.reply(http, body, [request], lambda _: _Writer(custom, uses_functions=body.uses_functions))
