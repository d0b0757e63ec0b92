"""Keeps account of requests, for the log, the metrics, the record of usage and the live page."""

import logging
import time
from urllib.parse import quote

from pannier.api.events import EventLog
from pannier.api.exchange import Exchange
from pannier.api.metrics import Metrics
from pannier.api.usage import UsageLog
from pannier.fleet.fleet import opened_requests

log = logging.getLogger("pannier.requests")

_KEYS = "/api/keys/"
_QUIET_ROUTES = ("/health", "/metrics/load", "/ui/state", "/ui/models", "/ui/page/{name}")


class Monitor(logging.Handler):
    """Follows open requests. As a handler of the fleet's log, it also keeps the latest events."""

    def __init__(self, metrics: Metrics, usage: UsageLog) -> None:
        super().__init__(logging.INFO)
        self.metrics = metrics
        self.usage = usage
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

    def record(self, exchange: Exchange, route: str | None) -> None:
        """Close the account of a request, however it ended."""
        self.open.pop(exchange, None)
        if exchange.prompt_tokens:
            self.prompt_tokens += exchange.prompt_tokens
            self.cached_tokens += exchange.cached_tokens
            self._closed_output_tokens += exchange.output_tokens
            self.metrics.used(exchange)
            self.usage.add(exchange)
        seconds = time.monotonic() - exchange.started_s
        self.metrics.request(route or "other", exchange.outcome, seconds)
        if (failure := exchange.failure) and exchange.outcome >= 500:  # what the client got wrong may quote it
            reason = "its answer broke a rule of its schema" if failure.quotes_answer else failure.message
            subject = exchange.model or route or "the server"
            self.events.add(f"A request to {subject} failed with {failure.status}: {reason}", alarming=True)
        log.log(logging.DEBUG if route in _QUIET_ROUTES else logging.INFO, "%s", describe(exchange, seconds))


def describe(exchange: Exchange, seconds: float) -> str:
    """A request's line in the log. It leaves out the text of an error, which may quote the request."""
    path = _KEYS + "NAME" if exchange.path.startswith(_KEYS) else exchange.path  # a key is easily given for its name
    words = [exchange.method, quote(path[:120], safe="/:"), str(exchange.outcome), f"{seconds:.3f}s"]
    if exchange.address:
        words.append(f"client={exchange.address}")
    if exchange.key:
        words.append(f"key={exchange.key_name}")
    if exchange.model:
        words.append(f"model={exchange.model}")
    if exchange.prompt_tokens:
        words.append(f"prompt={exchange.prompt_tokens} cached={exchange.cached_tokens} output={exchange.output_tokens}")
    return " ".join(words)
