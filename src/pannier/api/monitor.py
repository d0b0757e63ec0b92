"""Keeps account of requests, for the log, the metrics and the live page."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from pannier.api.events import EventLog
from pannier.api.exchange import Exchange
from pannier.api.metrics import Metrics
from pannier.chat.request import Delta, Done, Event, Started, Usage
from pannier.fleet.fleet import opened_requests

log = logging.getLogger("pannier.requests")

_QUIET_ROUTES = ("/ui/state", "/ui/models", "/ui/page/{name}")


class Monitor(logging.Handler):
    """Follows open requests. As a handler of the fleet's log, it also keeps the latest events."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__(logging.INFO)
        self.metrics = metrics
        self.open: dict[Exchange, list[int]] = {}  # requests for a model, oldest first, with their ids in the fleet
        self.events = EventLog()
        self._closed_output_tokens = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0

    @property
    def output_tokens(self) -> int:
        """Since the server started, open answers included."""
        return self._closed_output_tokens + sum(exchange.output_tokens for exchange in self.open)

    def emit(self, record: logging.LogRecord) -> None:
        self.events.add_record(record)

    def begin(self, exchange: Exchange, model: str) -> None:
        exchange.model = model
        opened_requests.set(self.open.setdefault(exchange, []))

    async def follow(self, exchange: Exchange, events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
        """Pass one answer's events on. Until its usage tells better, each delta counts as one token."""
        deltas = 0
        async with aclosing(events):
            async for event in events:
                if type(event) is Delta:
                    if not deltas:
                        self.metrics.first_token(exchange.model, time.monotonic() - exchange.started_s)
                    deltas += 1
                    exchange.output_tokens += 1
                elif type(event) is Started:
                    exchange.prompt_tokens = event.prompt_tokens
                elif type(event) is Done:
                    exchange.output_tokens += event.usage.output_tokens - deltas
                    self.count(exchange, event.usage)
                yield event

    def count(self, exchange: Exchange, usage: Usage) -> None:
        exchange.prompt_tokens, exchange.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.metrics.used(exchange.model, usage)

    def record(self, exchange: Exchange, route: str | None) -> None:
        """Close the account of a request, however it ended."""
        self.open.pop(exchange, None)
        self._closed_output_tokens += exchange.output_tokens
        seconds = time.monotonic() - exchange.started_s
        self.metrics.request(route or "other", exchange.outcome, seconds)
        if (failure := exchange.failure) and exchange.outcome >= 500:  # what the client got wrong may quote it
            reason = "its answer broke a rule of its schema" if failure.quotes_answer else failure.message
            subject = exchange.model or route or "the server"
            self.events.add(f"A request to {subject} failed with {failure.status}: {reason}", alarming=True)
        log.log(logging.DEBUG if route in _QUIET_ROUTES else logging.INFO, "%s", describe(exchange, seconds))


def describe(exchange: Exchange, seconds: float) -> str:
    """A request's line in the log. It leaves out the text of an error, which may quote the request."""
    words = [exchange.method, quote(exchange.path[:120], safe="/:"), str(exchange.outcome), f"{seconds:.3f}s"]
    if exchange.address:
        words.append(f"client={exchange.address}")
    if exchange.owner:
        words.append(f"key={exchange.owner[:8]}")
    if exchange.model:
        words.append(f"model={exchange.model}")
    if exchange.prompt_tokens:
        words.append(f"prompt={exchange.prompt_tokens} cached={exchange.cached_tokens} output={exchange.output_tokens}")
    return " ".join(words)
