"""The Prometheus metrics. Every label comes from the server's own names, so no client can multiply the series."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pannier.chat.request import Usage
from pannier.fleet.fleet import Fleet

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached ones included",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "output_tokens": "Tokens of finished answers",
    "drafted_tokens": "Tokens that speculation proposed",
    "accepted_tokens": "Proposed tokens that were kept",
}


class Metrics:
    """Touched once or twice per request, never per token."""

    def __init__(self, fleet: Fleet) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FleetCollector(fleet))
        self._requests = Counter("pannier_requests", "Requests that ended", ["route", "status"], registry=registry)
        self._tokens = {
            name: Counter(f"pannier_{name}", meaning, ["model"], registry=registry) for name, meaning in _TOKENS.items()
        }
        self._seconds = self._histogram("request_seconds", "Time of a whole request", "route", _SECONDS)
        self._first = self._histogram("time_to_first_token_seconds", "From arrival, loads included", "model", _SECONDS)
        self._rate = self._histogram("output_tokens_per_second", "Speed of one answer", "model", _RATES)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def first_token(self, model: str, seconds: float) -> None:
        self._first.labels(model).observe(seconds)

    def used(self, model: str, usage: Usage) -> None:
        for name, counter in self._tokens.items():
            counter.labels(model).inc(getattr(usage, name))
        if usage.output_tokens > 1 and usage.output_ns:
            self._rate.labels(model).observe(usage.output_tokens / usage.output_ns * 1e9)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _histogram(self, name: str, meaning: str, label: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"pannier_{name}", meaning, [label], buckets=buckets, registry=self._registry)


class _FleetCollector(Collector):
    """Reads the fleet's state at the moment of a scrape."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "pannier_queued_requests", "Requests that wait for a load or a slot", self._fleet.queued
        )
        yield GaugeMetricFamily("pannier_snapshot_bytes", "Host memory of saved prompts", self._fleet.snapshot_bytes)
        recoveries = CounterMetricFamily("pannier_recoveries", "Runners that were replaced", labels=["cause"])
        for cause, count in self._fleet.recoveries.items():
            recoveries.add_metric([cause], count)
        yield recoveries
        yield from self._by_model()

    def _by_model(self) -> Iterator[Metric]:
        running = GaugeMetricFamily("pannier_running_requests", "Requests that a loaded model holds", labels=["model"])
        labels = ["model", "device"]
        planned = GaugeMetricFamily("pannier_memory_planned_bytes", "Memory in the model's plan", labels=labels)
        used = GaugeMetricFamily("pannier_memory_used_bytes", "Memory that its runner allocated", labels=labels)
        for loaded in self._fleet.loaded():
            running.add_metric([loaded.model.name], loaded.requests)
            for share in loaded.plan.shares:
                planned.add_metric([loaded.model.name, share.id], share.total)
                used.add_metric([loaded.model.name, share.id], loaded.allocated.get(share.id, 0))
        yield from (running, planned, used)
