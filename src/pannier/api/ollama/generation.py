"""/api/generate and /api/chat, and the routes that count tokens."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pannier.api import fields, tools
from pannier.api.answers import Events, admit, ask, thinking_if_able, whole
from pannier.api.body import decode
from pannier.api.http import Stream, backend, json_reply, line, read
from pannier.chat.request import Completion, Delta, Done, Message, Request, ToolCall
from pannier.errors import InvalidRequestError


class _Shared(Struct):
    model: str = ""
    stream: bool = True
    options: dict[str, Any] = {}
    format: str | dict[str, Any] = ""
    think: bool | fields.Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    thinking_budget: int | None = None
    keep_alive: fields.KeepAlive = None
    truncate: bool = True
    shift: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    logit_bias: fields.Bias = {}
    render_only: bool = field(default=False, name="_debug_render_only")

    def _request(self, input: Completion | tuple[Message, ...], **rest: Any) -> Request:
        return Request(
            self.model,
            input,
            self.options,
            fields.keep_alive_s(self.keep_alive),
            schema=self._schema(),
            think=fields.think(self.think, fields.thinking_in(self.chat_template_kwargs)),
            template_variables=self.chat_template_kwargs,
            thinking_budget=fields.thinking_budget(self.thinking_budget),
            truncate=self.truncate,
            shift=self.shift,
            top_logprobs=fields.top_logprobs(self.logprobs, self.top_logprobs),
            logit_bias=fields.logit_bias(self.logit_bias),
            render_only=self.render_only,
            **rest,
        )

    def _schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, dict):
            return self.format
        if self.format.lstrip().startswith("{"):
            schema: dict[str, Any] = decode(self.format.encode(), "`format`")
            return schema
        if self.format.lower() not in ("", "json"):
            raise InvalidRequestError('invalid format; give "json" or a JSON Schema as an object')
        return fields.ANY_OBJECT if self.format else None


class GenerateBody(_Shared):
    prompt: str = ""
    system: str = ""
    template: str = ""
    suffix: str = ""
    images: list[str | None] = []
    raw: bool = False
    context: tuple[fields.Count, ...] = ()

    def request(self) -> Request:
        images = fields.images(self.images)
        system, template = self.system or None, self.template or None
        return self._request(Completion(self.prompt, system, template, self.suffix, images, self.raw, self.context))


class _Called(Struct):
    name: str = ""
    arguments: Any = None


class _Call(Struct):
    function: _Called = field(default_factory=_Called)
    id: str = ""


class _Message(Struct):
    role: str = "user"
    content: str = ""
    thinking: str = ""
    images: list[str | None] = []
    tool_calls: list[_Call] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def message(self) -> Message:
        images = fields.images(self.images)
        calls = tuple(
            ToolCall(call.function.name, tools.past_arguments(call.function.arguments), call.id)
            for call in self.tool_calls
        )
        role = fields.role(self.role)
        return Message(role, self.content, self.thinking, images, calls, self.tool_name, self.tool_call_id)


class ChatBody(_Shared):
    messages: list[_Message] = []
    offered: list[tools.Offered] = field(default_factory=list, name="tools")
    tool_choice: tools.Choice = "auto"

    def request(self) -> Request:
        offer = tools.offer(self.offered, self.tool_choice)
        return self._request(
            fields.conversation(each.message() for each in self.messages),
            tools=offer.tools,
            tool_choice=offer.choice,
        )


class TokenizeBody(Struct):
    content: str
    model: str = ""


class DetokenizeBody(Struct):
    tokens: list[fields.Count]
    model: str = ""


class _Writer:
    """Turns one answer's events into chunks."""

    def __init__(self, model: str, *, chat: bool) -> None:
        self._model = model
        self._chat = chat
        self._calls = 0

    def chunk(self, delta: Delta) -> dict[str, Any]:
        chunk: dict[str, Any] = {"model": self._model, "created_at": datetime.now(UTC)}
        text: dict[str, Any] = chunk
        if self._chat:
            text = chunk["message"] = {"role": "assistant", "content": delta.content}
        else:
            text["response"] = delta.content
        if delta.thinking:
            text["thinking"] = delta.thinking
        if delta.tool_calls:
            text["tool_calls"] = list(map(self._call, delta.tool_calls))
        chunk["done"] = False
        if delta.logprobs:
            chunk["logprobs"] = fields.logprobs(delta.logprobs)
        return chunk

    def last(self, delta: Delta, done: Done) -> dict[str, Any]:
        if done.rendered is not None:
            images = {"image_count": done.image_count} if done.image_count else {}
            return self.chunk(delta) | {"_debug_info": {"rendered_template": done.rendered, **images}}
        return self.chunk(delta) | {"done": True, "done_reason": done.reason} | _metrics(done)

    async def lines(self, events: Events) -> AsyncGenerator[bytes]:
        async with aclosing(events):
            async for event in events:
                if type(event) is Delta:
                    yield line(self.chunk(event))
                elif type(event) is Done:
                    yield line(self.last(Delta(), event))

    def _call(self, call: ToolCall) -> dict[str, Any]:
        self._calls += 1
        return {"id": call.id, "function": {"index": self._calls - 1, "name": call.name, "arguments": call.arguments}}


def _metrics(done: Done) -> dict[str, Any]:
    if done.reason in ("load", "unload"):
        return {"context_length": done.context_tokens} if done.context_tokens else {}
    usage = done.usage
    only_if_any = {
        "context": done.context,
        "truncated_messages": done.truncated_messages,
        "draft_count": usage.drafted_tokens,
        "draft_accepted_count": usage.accepted_tokens,
    }
    return {name: value for name, value in only_if_any.items() if value} | {
        "total_duration": usage.total_ns,
        "load_duration": usage.load_ns,
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_cached_count": usage.cached_tokens,
        "prompt_eval_duration": usage.prompt_ns,
        "eval_count": usage.output_tokens,
        "eval_duration": usage.output_ns,
    }


async def generate(http: HttpRequest) -> Response:
    body = await read(http, GenerateBody)
    return await _reply(http, body.request(), stream=body.stream and bool(body.prompt))


async def chat(http: HttpRequest) -> Response:
    body = await read(http, ChatBody)
    return await _reply(http, body.request(), stream=body.stream and bool(body.messages))


async def _reply(http: HttpRequest, request: Request, *, stream: bool) -> Response:
    if fields.thinking_in(request.template_variables):  # a hint, unlike `think`
        request = await thinking_if_able(http, request)
    writer = _Writer(request.model, chat=not isinstance(request.input, Completion))
    if stream and not request.render_only:
        return Stream(writer.lines(ask(http, request)))
    return json_reply(writer.last(*await whole(ask(http, request))))


async def tokenize(http: HttpRequest) -> Response:
    body = await read(http, TokenizeBody)
    tokens = await backend(http).service.tokenize(body.model, body.content, admit(http, body.model))
    return json_reply({"tokens": tokens})


async def detokenize(http: HttpRequest) -> Response:
    body = await read(http, DetokenizeBody)
    text = await backend(http).service.detokenize(body.model, body.tokens, admit(http, body.model))
    return json_reply({"content": text})


routes = [
    Route("/api/generate", generate, methods=["POST"]),
    Route("/api/chat", chat, methods=["POST"]),
    Route("/api/tokenize", tokenize, methods=["POST"]),
    Route("/api/detokenize", detokenize, methods=["POST"]),
]
