"""Takes translated requests to the service, and its events back."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from pannier.api.exchange import Exchange
from pannier.api.http import Backend, backend, exchange
from pannier.chat import budget
from pannier.chat.caller import Caller, Tally
from pannier.chat.capabilities import capabilities
from pannier.chat.preparation import Preparation
from pannier.chat.request import Delta, Done, Embeddings, Event, Request, Scores, Started
from pannier.chat.service import Service
from pannier.fleet.session import OnCount

Events = AsyncGenerator[Event]
Numbered = AsyncGenerator[tuple[int, Event]]


def ask(http: HttpRequest, request: Request, shared: Preparation | None = None) -> Events:
    """Start an answer on the caller's account."""
    request = replace(request, caller=admit(http, request.model))
    return _counted(backend(http), exchange(http), backend(http).service.generate(request, shared))


def admit(http: HttpRequest, model: str) -> Caller:
    """Open the account of a request for a model, if its key's limits allow one more."""
    parts, account = backend(http), exchange(http)
    parts.monitor.begin(account, parts.store.get(model).name)
    parts.limiter.admit(account, time.monotonic())
    return account.caller


async def _counted(parts: Backend, account: Exchange, events: Events) -> Events:
    silent = True
    async with aclosing(events):
        async for event in events:
            if type(event) is Delta:
                if silent:
                    silent = False
                    parts.monitor.metrics.first_token(account.model, time.monotonic() - account.started_s)
            elif type(event) is Started:
                _charge(parts, account, event.tally)
            elif type(event) is Done:
                account.unfinished -= 1
                parts.monitor.metrics.answered(account.model, event.usage)
            yield event


def _charge(parts: Backend, account: Exchange, tally: Tally) -> None:
    if not account.tallies:  # requests that came together were all admitted before any had a size
        parts.limiter.check_tokens(account, time.monotonic())
    account.tallies.append(tally)


async def thinking_if_able(http: HttpRequest, request: Request) -> Request:
    """Agents send their effort to every model, so one that cannot think answers without."""
    parts = backend(http)
    if not request.think:
        return request
    able = await budget.run(partial(capabilities, parts.store.get(request.model), parts.settings))
    return request if "thinking" in able else replace(request, think=False, thinking_budget=None)


async def compute[Result: (Embeddings, Scores)](
    http: HttpRequest, model: str, work: Callable[[Service, Caller, OnCount], Awaitable[Result]]
) -> Result:
    """Embed or rerank on the caller's account."""
    account = exchange(http)

    def count(tokens: int) -> None:
        if not account.tallies:  # a runner that replaces a lost one counts again
            _charge(backend(http), account, Tally(tokens))

    result = await work(backend(http).service, admit(http, model), count)
    account.tallies = [Tally(result.usage.prompt_tokens)]
    return result


async def whole(events: Events) -> tuple[Delta, Done]:
    """Wait for the end of an answer, and join its deltas."""
    return (await whole_each([events]))[0]


async def whole_each(answers: Sequence[Events]) -> list[tuple[Delta, Done]]:
    deltas: list[list[Delta]] = [[] for _ in answers]
    endings: dict[int, Done] = {}
    async with aclosing(interleaved(answers)) as events:
        async for index, event in events:
            if isinstance(event, Delta):
                deltas[index].append(event)
            elif isinstance(event, Done):
                endings[index] = event
    return [(_joined(parts), endings[index]) for index, parts in enumerate(deltas)]


def _joined(deltas: list[Delta]) -> Delta:
    return Delta(
        thinking="".join(delta.thinking for delta in deltas),
        content="".join(delta.content for delta in deltas),
        tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
    )


def interleaved(answers: Sequence[Events]) -> Numbered:
    """Run answers side by side and number their events. The first error ends them all."""
    return _alone(answers[0]) if len(answers) == 1 else _together(answers)


async def _alone(events: Events) -> Numbered:
    async with aclosing(events):
        async for event in events:
            yield 0, event


async def _together(answers: Sequence[Events]) -> Numbered:
    queue: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue(len(answers))

    async def pump(index: int, events: Events) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await queue.put((index, event))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(index, events)) for index, events in enumerate(answers)]
    try:
        for _ in pumps:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
