"""/v1/responses: the request."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from pannier.api import fields, tools
from pannier.api.openai import response_items, shared
from pannier.api.openai.response_items import Item
from pannier.chat.request import Message, Request
from pannier.errors import InvalidRequestError
from pannier.options import Options

# The levels that a response may name, by those that a request may.
_EFFORTS = {name: name for name in ("none", "low", "medium", "high", "xhigh")} | {"minimal": "low", "max": "xhigh"}


class _Text(Struct):
    format: shared.Format = field(default_factory=shared.Format)


class ResponseBody(shared.Sampled):
    input: str | list[Item] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    offered: tuple[tools.Offered, ...] = field(default=(), name="tools")
    tool_choice: tools.Choice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: shared.Reasoning = field(default_factory=shared.Reasoning)
    thinking_budget: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: tuple[str, ...] = ()
    top_logprobs: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: bool = True
    previous_response_id: str = ""
    conversation: Any = None
    prompt: Any = None

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item("message", role="user", content=self.input)] if self.input else []
        return self.input

    def offer(self, items: Sequence[Item]) -> tools.Offer:
        offered = [*self.offered, *(each for item in items for each in item.added_tools)]
        return tools.offer(offered, self.tool_choice, parallel=self.parallel_tool_calls)

    def request(self, items: Sequence[Item] | None = None) -> Request:
        """`items` is the whole conversation, where the input only refers to parts of it."""
        if self.conversation or self.prompt:
            raise InvalidRequestError(
                f"`{'conversation' if self.conversation else 'prompt'}` names text that this server does not store; "
                "send that text in `input`, or use previous_response_id"
            )
        items = self.items() if items is None else items
        system, offer = [Message("system", self.instructions)] if self.instructions else [], self.offer(items)
        return self._request(
            fields.conversation([*system, *response_items.messages(items)]),
            self.max_output_tokens,
            tools=offer.tools,
            tool_choice=offer.choice,
            schema=self._schema(self.text.format),
            think=self._think(self.reasoning.effort),
            thinking_budget=fields.thinking_budget(self.thinking_budget),
            top_logprobs=fields.top_logprobs("message.output_text.logprobs" in self.include, self.top_logprobs),
            truncate=self.truncation == "auto",
        )

    def echo(self, request: Request, options: Options) -> dict[str, Any]:
        """The fields that a response repeats, as they took effect."""
        same = ["model", "instructions", "max_output_tokens", "parallel_tool_calls", "top_logprobs", "truncation"]
        same += ["metadata", "safety_identifier", "prompt_cache_key", "store"]
        sampling = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
        choice, format = request.tool_choice, self.text.format
        shown: dict[str, Any] = {"type": "text" if request.schema is None else "json_object"}
        if format.type == "json_schema":
            shown = {"type": format.type, "name": format.name, "description": None, "schema": request.schema}
            shown["strict"] = True
        return {
            **{name: getattr(self, name) for name in same},
            **{name: getattr(options, name) for name in sampling},
            "previous_response_id": self.previous_response_id or None,
            "reasoning": {"effort": _EFFORTS.get(self.reasoning.effort or ""), "summary": None},
            "text": {"format": shown},
            "tool_choice": {"type": "function", "name": choice.name} if choice.name else choice.mode,
            "tools": [
                {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
                | {"strict": tool.strict}
                for tool in request.tools
            ],
        }
