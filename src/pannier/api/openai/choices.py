"""The reply of chat and of completions: one or more choices, whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier import __version__
from pannier.api.answers import Events, ask, interleaved, whole_each
from pannier.api.http import Framing, Stream, data, json_reply
from pannier.api.openai.shared import HEARTBEAT, Sampled
from pannier.chat.preparation import Preparation
from pannier.chat.request import Delta, Done, Request, Usage
from pannier.errors import InvalidRequestError

MAX_CHOICES = 128

_FRAMING = Framing(b"text/event-stream", lambda failure: data(failure.for_openai()), HEARTBEAT)


class _StreamOptions(Struct):
    include_usage: bool = False


class Choosing(Sampled):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    # What clients send to constrain other servers.
    grammar: Any = None
    guided_json: Any = None


class Writer(ABC):
    """Turns one answer's events into the route's `choices`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.index = index

    @abstractmethod
    def whole(self, delta: Delta, done: Done) -> dict[str, Any]: ...

    @abstractmethod
    def chunk(self, delta: Delta, done: Done | None = None) -> dict[str, Any]: ...


async def reply(http: HttpRequest, body: Choosing, requests: Sequence[Request], writer: type[Writer]) -> Response:
    """Answer each request `n` times."""
    if (count := len(requests) * body.n) > MAX_CHOICES:
        raise InvalidRequestError(f"the request asks for {count} choices but the limit is {MAX_CHOICES}; split it")
    prepared = [(request, Preparation()) for request in requests]
    answers = [ask(http, _variant(request, number), shared) for request, shared in prepared for number in range(body.n)]
    head = {
        "id": f"{writer.id_prefix}-{secrets.token_hex(12)}",
        "object": writer.chunk_object if body.stream else writer.whole_object,
        "created": int(time.time()),
        "model": body.model,
        "system_fingerprint": f"pannier-{__version__}",
    }
    if body.stream:
        return Stream(_chunks(body, head, answers, writer), _FRAMING)
    results = await whole_each(answers)
    choices = [writer(index).whole(*result) for index, result in enumerate(results)]
    return json_reply(head | {"choices": choices, "usage": _usage([done.usage for _, done in results], body.n)})


def _variant(request: Request, number: int) -> Request:
    """With one seed for all, every choice would be the same."""
    seed = request.options.get("seed")
    if not number or type(seed) is not int or seed == -1:
        return request
    return replace(request, options=request.options | {"seed": (seed + number) % 2**63})


async def _chunks(
    body: Choosing, head: dict[str, Any], answers: list[Events], writer: type[Writer]
) -> AsyncGenerator[bytes, None]:
    writers = [writer(index) for index in range(len(answers))]
    usages = [Usage()] * len(answers)
    async with aclosing(interleaved(answers)) as events:
        async for index, event in events:
            if type(event) is Delta:
                yield data({**head, "choices": (writers[index].chunk(event),)})
            elif type(event) is Done:
                usages[index] = event.usage
                yield data({**head, "choices": (writers[index].chunk(Delta(), event),)})
    if body.stream_options.include_usage:
        yield data({**head, "choices": (), "usage": _usage(usages, body.n)})
    yield b"data: [DONE]\n\n"


def _usage(usages: list[Usage], n: int) -> dict[str, Any]:
    """A prompt counts once, and as cached only as far as it was for the choice that read it."""
    groups = (usages[start : start + n] for start in range(0, len(usages), n))
    prompt_tokens = sum(usage.prompt_tokens for usage in usages[::n])
    output_tokens = sum(usage.output_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(min(each.cached_tokens for each in group) for group in groups)},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.thinking_tokens for usage in usages)},
    }
