"""The Prometheus metrics. Every label comes from the server's own names, so no client can multiply the series."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pannier.api.exchange import Exchange
from pannier.chat.request import Usage
from pannier.fleet.interface import FleetLike

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
_QUEUED = "Requests that wait for a load or a slot"
_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached ones included",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "output_tokens": "Tokens of answers, cancelled ones included",
}
_DRAFTS = {
    "drafted_tokens": "Tokens that speculation proposed",
    "accepted_tokens": "Proposed tokens that were kept",
}


class Metrics:
    """Touched once or twice per request, never per token."""

    def __init__(self, fleet: FleetLike) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._load = _LoadCollector(fleet)
        registry.register(self._load)
        registry.register(_FleetCollector(fleet))
        self._requests = Counter("pannier_requests", "Requests that ended", ["route", "status"], registry=registry)
        self._tokens = self._counters(_TOKENS, "model", "key")
        self._drafts = self._counters(_DRAFTS, "model")
        self._seconds = self._histogram("request_seconds", "Time of a whole request", "route", _SECONDS)
        self._first = self._histogram("time_to_first_token_seconds", "From arrival, loads included", "model", _SECONDS)
        self._rate = self._histogram("output_tokens_per_second", "Speed of one answer", "model", _RATES)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def first_token(self, model: str, seconds: float) -> None:
        self._first.labels(model).observe(seconds)

    def used(self, exchange: Exchange) -> None:
        for name, counter in self._tokens.items():
            counter.labels(exchange.model, exchange.key_name).inc(getattr(exchange, name))

    def answered(self, model: str, usage: Usage) -> None:
        for name, counter in self._drafts.items():
            counter.labels(model).inc(getattr(usage, name))
        if usage.output_tokens > 1 and usage.output_ns:
            self._rate.labels(model).observe(usage.output_tokens / usage.output_ns * 1e9)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def render_load(self) -> bytes:
        return generate_latest(self._load)

    def _counters(self, meanings: dict[str, str], *labels: str) -> dict[str, Counter]:
        return {
            name: Counter(f"pannier_{name}", text, labels, registry=self._registry) for name, text in meanings.items()
        }

    def _histogram(self, name: str, meaning: str, label: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"pannier_{name}", meaning, [label], buckets=buckets, registry=self._registry)


class _LoadCollector(Collector):
    """What Kubernetes' inference gateways route by. They read vLLM's names unless told otherwise, one series each."""

    def __init__(self, fleet: FleetLike) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        loaded = self._fleet.loaded()
        running = sum(min(each.requests, each.plan.shape.slots) for each in loaded)
        fullest = max((each.kv_cache_usage for each in loaded), default=0)
        yield GaugeMetricFamily("vllm:num_requests_waiting", _QUEUED, self._fleet.queued)
        yield GaugeMetricFamily("vllm:num_requests_running", "Requests that have a slot", running)
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Use of the fullest KV cache, from 0 to 1", fullest)


class _FleetCollector(Collector):
    """Reads the fleet's state at the moment of a scrape."""

    def __init__(self, fleet: FleetLike) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("pannier_queued_requests", _QUEUED, self._fleet.queued)
        yield GaugeMetricFamily("pannier_snapshot_bytes", "Host memory of saved prompts", self._fleet.snapshot_bytes)
        recoveries = CounterMetricFamily("pannier_recoveries", "Runners that were replaced", labels=["cause"])
        for cause, count in self._fleet.recoveries.items():
            recoveries.add_metric([cause], count)
        yield recoveries
        meaning = "Requests whose runner was lost, by whether they went on"
        interrupted = CounterMetricFamily("pannier_interrupted_requests", meaning, labels=["outcome"])
        for outcome in ("resumed", "failed"):
            interrupted.add_metric([outcome], self._fleet.interrupted[outcome])
        yield interrupted
        nodes = GaugeMetricFamily("pannier_node_up", "Whether a node takes requests", labels=["node"])
        for name, is_serving in self._fleet.serving.items():
            nodes.add_metric([name], is_serving)
        yield nodes
        yield from self._by_model()

    def _by_model(self) -> Iterator[Metric]:
        is_cluster = any(self._fleet.serving)  # a single machine's node has no name
        labels = ["model", "node"] if is_cluster else ["model"]
        running = GaugeMetricFamily("pannier_running_requests", "Requests that a loaded model holds", labels=labels)
        labels = [*labels, "device"]
        planned = GaugeMetricFamily("pannier_memory_planned_bytes", "Memory in the model's plan", labels=labels)
        used = GaugeMetricFamily("pannier_memory_used_bytes", "Memory that its runner allocated", labels=labels)
        for loaded in self._fleet.loaded():
            names = [loaded.model.name, loaded.node] if is_cluster else [loaded.model.name]
            running.add_metric(names, loaded.requests)
            for share in loaded.plan.shares:
                planned.add_metric([*names, share.id], share.total)
                used.add_metric([*names, share.id], loaded.allocated.get(share.id, 0))
        yield from (running, planned, used)
