"""Routes that say how the server is."""

import time
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from pannier import __version__
from pannier.api.http import backend, json_reply
from pannier.api.ollama import runners
from pannier.fleet.status import Loaded
from pannier.planner.plan import HOST, describe
from pannier.store.remote import OLLAMA_VERSION

_FOREVER_S = 2**63 / 1e9  # as far ahead as Ollama puts it


async def root(http: HttpRequest) -> Response:
    return PlainTextResponse("Ollama is running")  # clients look for these words


async def version(http: HttpRequest) -> Response:
    return json_reply({"version": OLLAMA_VERSION, "pannier": __version__})


async def ps(http: HttpRequest) -> Response:
    latest_first = sorted(backend(http).fleet.loaded(), key=lambda loaded: -loaded.expires_at)
    return json_reply({"models": list(map(_row, latest_first))})


def _row(loaded: Loaded) -> dict[str, Any]:
    model, shares = loaded.model, loaded.plan.shares
    on_devices = sum(share.total for share in shares if share.id != HOST)
    # Clients show size_vram / size as the GPU's part. The host always keeps the input embeddings, which is no offload.
    offloaded = not on_devices or any(share.layers for share in shares if share.id == HOST)
    return {
        "name": model.name,
        "model": model.name,
        "size": sum(share.total for share in shares) if offloaded else on_devices,
        "size_vram": on_devices,
        "digest": model.digest,
        "details": runners.details(model),
        "runner": runners.runner(model),
        "expires_at": datetime.fromtimestamp(min(loaded.expires_at, time.time() + _FOREVER_S), UTC).astimezone(),
        "context_length": loaded.context_tokens,
        "requests": loaded.requests,
        "pid": loaded.pid,
        "plan": describe(loaded.plan),
    } | ({"node": loaded.node} if loaded.node else {})


async def metrics(http: HttpRequest) -> Response:
    return Response(backend(http).monitor.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def load(http: HttpRequest) -> Response:
    return Response(backend(http).monitor.metrics.render_load(), media_type=CONTENT_TYPE_LATEST)


async def health(http: HttpRequest) -> Response:
    """Anyone may ask, so it names no model."""
    if not any(backend(http).fleet.serving.values()):
        return json_reply({"status": "no node"}, 503)
    return json_reply({"status": "loading"}, 503) if backend(http).preloading else json_reply({"status": "ok"})


routes = [
    Route("/", root),
    Route("/health", health),
    Route("/api/version", version),
    Route("/api/ps", ps),
    Route("/metrics", metrics),
    Route("/metrics/load", load),
]
