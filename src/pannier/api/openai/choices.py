"""The reply of chat and of completions: one or more choices, whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier import __version__
from pannier.api.answers import Events, ask, interleaved, whole_each
from pannier.api.http import Framing, Stream, data, json_reply
from pannier.api.openai.shared import HEARTBEAT, Format, Sampled
from pannier.chat.preparation import Preparation
from pannier.chat.request import Delta, Done, Request, Usage
from pannier.errors import InvalidRequestError

MAX_CHOICES = 128

FRAMING = Framing(b"text/event-stream", lambda failure: data(failure.for_openai()), lambda: HEARTBEAT)


class _StreamOptions(Struct):
    include_usage: bool = False


class Choosing(Sampled):
    n: Annotated[int, Meta(ge=0, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    response_format: Format = field(default_factory=Format)

    def __post_init__(self) -> None:
        self.n = self.n or 1


class Writer(ABC):
    """Turns one answer's events into one of the route's `choices`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def whole(self, delta: Delta, done: Done) -> dict[str, Any]: ...

    @abstractmethod
    def chunk(self, delta: Delta, done: Done | None = None) -> dict[str, Any]: ...


async def reply(
    http: HttpRequest, body: Choosing, requests: Sequence[Request], writer: Callable[[Request], Writer]
) -> Response:
    """Answer each request `n` times."""
    if (count := len(requests) * body.n) > MAX_CHOICES:
        raise InvalidRequestError(f"the request asks for {count} choices but the limit is {MAX_CHOICES}; split it")
    prepared = [(request, Preparation()) for request in requests]
    answers = [ask(http, _variant(request, number), shared) for request, shared in prepared for number in range(body.n)]
    writers = [writer(request) for request in requests for _ in range(body.n)]
    head = {
        "id": f"{writers[0].id_prefix}-{secrets.token_hex(12)}",
        "object": writers[0].chunk_object if body.stream else writers[0].whole_object,
        "created": int(time.time()),
        "model": body.model,
        "system_fingerprint": f"pannier-{__version__}",
    }
    if body.stream:
        return Stream(_chunks(body, head, answers, writers), FRAMING)
    results = await whole_each(answers)
    choices = [{"index": index, **writers[index].whole(*result)} for index, result in enumerate(results)]
    return json_reply(head | {"choices": choices, **_account([done.usage for _, done in results], body.n)})


def _variant(request: Request, number: int) -> Request:
    """With one seed for all, every choice would be the same."""
    seed = request.options.get("seed")
    if not number or type(seed) is not int or seed == -1:
        return request
    return replace(request, options=request.options | {"seed": (seed + number) % 2**63})


async def _chunks(
    body: Choosing, head: dict[str, Any], answers: list[Events], writers: list[Writer]
) -> AsyncGenerator[bytes]:
    usages = [Usage()] * len(answers)
    async with aclosing(interleaved(answers)) as events:
        async for index, event in events:
            if type(event) is Delta:
                yield data({**head, "choices": ({"index": index, **writers[index].chunk(event)},)})
            elif type(event) is Done:
                usages[index] = event.usage
                yield data({**head, "choices": ({"index": index, **writers[index].chunk(Delta(), event)},)})
    if body.stream_options.include_usage:
        yield data({**head, "choices": (), **_account(usages, body.n)})
    yield b"data: [DONE]\n\n"


def _account(usages: list[Usage], n: int) -> dict[str, Any]:
    """`timings` is llama-server's field, and describes the first choice."""
    first = usages[0]
    timings: dict[str, float] = {"cache_n": first.cached_tokens}
    for name, count, ns in (
        ("prompt", first.prompt_tokens - first.cached_tokens, first.prompt_ns),
        ("predicted", first.output_tokens, first.output_ns),
    ):
        timings |= {f"{name}_n": count, f"{name}_ms": ns / 1e6, f"{name}_per_token_ms": ns / 1e6 / max(count, 1)}
        timings[f"{name}_per_second"] = count * 1e9 / ns if ns else 0
    return {"usage": _usage(usages, n), "timings": timings}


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
