"""/v1/messages: the reply, a list of blocks that open, fill and close in turn."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from pannier.api.answers import Events
from pannier.api.body import encode
from pannier.api.http import Framing, event
from pannier.chat.request import Delta, Done, Started, ToolCall, Usage

FRAMING = Framing(
    b"text/event-stream", lambda failure: event("error", error=failure.for_anthropic()["error"]), lambda: event("ping")
)


class MessageWriter:
    """Turns one answer's events into a message."""

    def __init__(self, model: str, *, shows_thinking: bool = True) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = shows_thinking
        self._index = -1
        self._open = ""  # the type of the block at that index, while it is being filled
        self._called = False

    def whole(self, delta: Delta, done: Done) -> dict[str, Any]:
        blocks = [_thinking(delta.thinking if self._shows_thinking else "")] if delta.thinking else []
        if delta.content or not (blocks or delta.tool_calls):
            blocks.append({"type": "text", "text": delta.content})
        blocks += [_tool_use(call, call.arguments) for call in delta.tool_calls]
        ending = _ending(done, called=bool(delta.tool_calls))
        return {**self._head, "content": blocks, **ending, "usage": _usage(done.usage)}

    async def stream(self, events: Events) -> AsyncGenerator[bytes]:
        async with aclosing(events):
            async for each in events:
                if type(each) is Delta:
                    if chunk := b"".join(self._add(each)):
                        yield chunk
                elif type(each) is Started:
                    empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
                    yield event(
                        "message_start", message=self._head | empty | {"usage": _usage(Usage(each.prompt_tokens))}
                    )
                elif type(each) is Done:
                    yield b"".join(self._finish(each))

    def _add(self, delta: Delta) -> Iterator[bytes]:
        if delta.thinking:
            if self._open != "thinking":
                yield self._begin(_thinking(""))
            if self._shows_thinking:
                yield self._fill(type="thinking_delta", thinking=delta.thinking)
        if delta.content:
            if self._open != "text":
                yield self._begin({"type": "text", "text": ""})
            yield self._fill(type="text_delta", text=delta.content)
        for call in delta.tool_calls:
            self._called = True
            yield self._begin(_tool_use(call, {}))
            yield self._fill(type="input_json_delta", partial_json=encode(call.arguments).decode())
            yield self._close()

    def _finish(self, done: Done) -> Iterator[bytes]:
        if self._index < 0:
            yield self._begin({"type": "text", "text": ""})
        yield self._close()
        yield event("message_delta", delta=_ending(done, called=self._called), usage=_usage(done.usage))
        yield event("message_stop")

    def _begin(self, block: dict[str, Any]) -> bytes:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + event("content_block_start", index=self._index, content_block=block)

    def _fill(self, **delta: str) -> bytes:
        return event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        was_open, self._open = self._open, ""
        return event("content_block_stop", index=self._index) if was_open else b""


def _thinking(text: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(done: Done, *, called: bool) -> dict[str, Any]:
    if done.reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if called:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if done.stop_string else "end_turn", "stop_sequence": done.stop_string}


def _usage(usage: Usage) -> dict[str, int]:
    """In this dialect the counts of input do not overlap: they add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
