"""/v1/chat/completions."""

from typing import Any

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields
from pannier.api.http import encode, read
from pannier.api.openai import choices, shared
from pannier.chat.request import Delta, Done, Message, Request, ToolCall
from pannier.errors import InvalidRequestError


class _Called(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    function: _Called
    id: str = ""


class _Message(Struct):
    role: str
    content: shared.Content = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""
    function_call: Any = None
    audio: Any = None

    def message(self) -> Message:
        fields.refuse(function_call=self.function_call, audio=self.audio)
        role = fields.role(self.role)
        return fields.message(
            role,
            shared.parts(self.content),
            "\n",
            thinking=self.reasoning or self.reasoning_content,
            tool_calls=tuple(
                ToolCall(call.function.name, shared.arguments(call.function.arguments), call.id)
                for call in self.tool_calls
            ),
            tool_name=self.name if role == "tool" else "",
            tool_call_id=self.tool_call_id,
        )


class ChatBody(choices.Choosing):
    messages: tuple[_Message, ...] = ()
    max_completion_tokens: fields.Positive | None = None
    tools: tuple[fields.FunctionTool, ...] = ()
    tool_choice: fields.Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: shared.Format = field(default_factory=shared.Format)
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning: shared.Reasoning = field(default_factory=shared.Reasoning)
    reasoning_effort: fields.Effort | None = None
    think: bool | fields.Effort | None = None
    thinking_budget: fields.Count | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    modalities: tuple[str, ...] = ()
    verbosity: str = "medium"
    audio: Any = None
    functions: Any = None
    web_search_options: Any = None

    def request(self) -> Request:
        self._check()
        strict = any(each.function.strict for each in self.tools)
        ways_to_say = (self.reasoning.effort, self.reasoning_effort, self.think)
        return self._request(
            fields.conversation(each.message() for each in self.messages),
            self.max_completion_tokens or self.max_tokens,
            tools=tuple(each.tool() for each in self.tools),
            tool_choice=fields.tool_choice(self.tool_choice, parallel=self.parallel_tool_calls, strict=strict),
            schema=self.response_format.constraint(),
            think=fields.think(*ways_to_say, fields.thinking_in(self.chat_template_kwargs)),
            template_variables=self.chat_template_kwargs,
            thinking_budget=self.thinking_budget,
            top_logprobs=fields.top_logprobs(self.logprobs, self.top_logprobs),
            truncate=False,
        )

    def _check(self) -> None:
        if not self.messages:
            raise InvalidRequestError("messages is empty; give at least one")
        fields.refuse(
            modalities=set(self.modalities) - {"text"},
            verbosity=self.verbosity != "medium",
            audio=self.audio,
            functions=self.functions,
            web_search_options=self.web_search_options is not None,
            grammar=self.grammar,
            guided_json=self.guided_json,
        )


class _Writer(choices.Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _calls = 0
    _introduced = False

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
        if delta.tool_calls:
            change["tool_calls"] = list(map(self._call, delta.tool_calls))
        reason = done and ("tool_calls" if self._calls and done.reason == "stop" else done.reason)
        choice = {"index": self.index, "delta": change, "finish_reason": reason}
        if delta.logprobs:
            choice["logprobs"] = {"content": fields.logprobs(delta.logprobs)}
        return choice

    def _call(self, call: ToolCall) -> dict[str, Any]:
        self._calls += 1
        function = {"name": call.name, "arguments": encode(call.arguments).decode()}
        return {"id": call.id, "index": self._calls - 1, "type": "function", "function": function}


async def create(http: HttpRequest) -> Response:
    body = await read(http, ChatBody)
    return await choices.reply(http, body, [body.request()], _Writer)
