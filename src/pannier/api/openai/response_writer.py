"""/v1/responses: the reply, a list of items that open, fill and close in turn."""

import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from pannier.api import fields, tools
from pannier.api.answers import Events
from pannier.api.body import encode
from pannier.api.failures import Failure
from pannier.api.http import event
from pannier.api.openai.shared import HEARTBEAT
from pannier.chat.request import Delta, Done, Event, Logprob, Started, ToolCall, Usage

Step = tuple[str, dict[str, Any]]  # an event's type, without "response.", and its fields
Keep = Callable[[str, list[dict[str, Any]]], bool]  # stores a response by its id and output, and says whether it could

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "compaction": "cmp",
}


class ResponseWriter:
    """Builds one response, and the events that tell a client how it was built."""

    def __init__(self, echo: dict[str, Any], offer: tools.Offer, keep: Keep | None, *, compacts: bool) -> None:
        self._output: list[dict[str, Any]] = []
        self._response: dict[str, Any] = echo | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "output": self._output,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "max_tool_calls": None,
            "background": False,
            "service_tier": "default",
        }
        self._offer, self._keep, self._compacts = offer, keep, compacts
        self._announced = False
        self._numbers = itertools.count()
        self._open = ""  # the type of the last item, while it is being filled
        self._place: dict[str, Any] = {}  # how its events name it
        self._text: list[str] = []
        self._logprobs: list[dict[str, Any]] = []
        self._unsent: list[Logprob] = []

    def whole(self, delta: Delta, done: Done) -> dict[str, Any]:
        list(itertools.chain(self._add(delta), self._finish(done)))
        return self._response

    async def stream(self, events: Events) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(events):
                async for each in events:
                    # Each step is encoded before the next one changes the items that it refers to.
                    yield b"".join(map(self._event, itertools.chain(self._announce(), self._steps(each))))
        finally:
            if self._response["status"] == "in_progress" and self._output:
                list(self._close("incomplete"))
                self._store()  # a client that stopped the answer still refers to what it has seen

    def heartbeat(self) -> bytes:
        """An event, since Codex gives up on a stream that has only comments."""
        if self._response["status"] != "in_progress":
            return HEARTBEAT
        return b"".join(map(self._event, self._announce() or [("in_progress", {"response": self._response})]))

    def failed(self, failure: Failure) -> bytes:
        told = {"code": failure.code or "server_error", "message": failure.message, "param": None}
        self._response.update(status="failed", error={"code": told["code"], "message": failure.message})
        # The nested copy is what makes OpenAI's own clients raise.
        error = event("error", sequence_number=next(self._numbers), **told, **failure.for_openai())
        return error + self._event(("failed", {"response": self._response}))

    def _event(self, step: Step) -> bytes:
        return event(f"response.{step[0]}", sequence_number=next(self._numbers), **step[1])

    def _announce(self) -> list[Step]:
        kinds, self._announced = () if self._announced else ("created", "in_progress"), True
        return [(kind, {"response": self._response}) for kind in kinds]

    def _store(self) -> None:
        if self._keep:
            self._response["store"] = self._keep(self._response["id"], self._output)

    def _steps(self, each: Event) -> Iterable[Step]:
        if isinstance(each, Started):
            return []
        return self._add(each) if isinstance(each, Delta) else self._finish(each)

    def _add(self, delta: Delta) -> Iterator[Step]:
        if self._compacts:
            yield from self._begin("compaction", encrypted_content=delta.content)
            return
        self._unsent += delta.logprobs  # only text has a place for them
        if delta.thinking:
            yield from self._think(delta.thinking)
        if delta.content or (delta.logprobs and self._open == "message"):
            yield from self._say(delta.content)
        for call in delta.tool_calls:
            yield from self._call(call)

    def _think(self, text: str) -> Iterator[Step]:
        if self._open != "reasoning":
            yield from self._begin("reasoning", summary=[])
            self._place["summary_index"] = 0
            yield "reasoning_summary_part.added", self._place | {"part": {"type": "summary_text", "text": ""}}
        self._text.append(text)
        yield "reasoning_summary_text.delta", self._place | {"delta": text}

    def _say(self, text: str) -> Iterator[Step]:
        if self._open != "message":
            yield from self._begin("message", role="assistant", content=[])
            self._place["content_index"] = 0
            yield "content_part.added", self._place | {"part": self._text_part()}
        entries, self._unsent = fields.logprobs(self._unsent), []
        self._text.append(text)
        self._logprobs += entries
        yield "output_text.delta", self._place | {"delta": text, "logprobs": entries}

    def _call(self, call: ToolCall) -> Iterator[Step]:
        named = {"name": call.name}
        if namespace := self._offer.namespaces.get(call.name):
            named = {"namespace": namespace, "name": call.name.removeprefix(f"{namespace}.")}
        if call.name in self._offer.custom:
            kind, key, text = "custom_tool_call", "input", tools.text_input(call)
        else:
            kind, key, text = "function_call", "arguments", encode(call.arguments).decode()
        yield from self._begin(kind, call_id=call.id, **named, **{key: ""})
        self._output[-1][key] = text
        yield f"{kind}_{key}.delta", self._place | {"delta": text}
        yield f"{kind}_{key}.done", self._place | {key: text, "name": named["name"]}
        yield from self._close()

    def _begin(self, kind: str, **content: Any) -> Iterator[Step]:
        yield from self._close()
        item = {"id": f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}", "type": kind, "status": "in_progress", **content}
        self._open, self._text, self._logprobs = kind, [], []
        self._place = {"item_id": item["id"], "output_index": len(self._output)}
        self._output.append(item)
        yield "output_item.added", {"output_index": self._place["output_index"], "item": item}

    def _close(self, status: str = "completed") -> Iterator[Step]:
        if not self._open:
            return
        item, text = self._output[-1], "".join(self._text)
        if self._open == "reasoning":
            part = {"type": "summary_text", "text": text}
            item.update(summary=[part], encrypted_content=text)  # clients that keep no summary send this back
            yield "reasoning_summary_text.done", self._place | {"text": text}
            yield "reasoning_summary_part.done", self._place | {"part": part}
        elif self._open == "message":
            item["content"] = [self._text_part()]
            yield "output_text.done", self._place | {"text": text, "logprobs": self._logprobs}
            yield "content_part.done", self._place | {"part": item["content"][0]}
        self._open, item["status"] = "", status
        yield "output_item.done", {"output_index": self._place["output_index"], "item": item}

    def _text_part(self) -> dict[str, Any]:
        return {"type": "output_text", "text": "".join(self._text), "annotations": [], "logprobs": self._logprobs}

    def _finish(self, done: Done) -> Iterator[Step]:
        status = "incomplete" if done.reason == "length" else "completed"
        yield from self._close(status)
        self._response.update(status=status, completed_at=int(time.time()), usage=_usage(done.usage))
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._store()
        yield status, {"response": self._response}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
    }
