"""The live page and the state that it polls. The state holds no prompt, key or address of a client."""

import math
import time
from importlib.resources import files
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pannier import __version__
from pannier.api.events import Notice
from pannier.api.exchange import Exchange
from pannier.api.failures import without_folders
from pannier.api.http import backend, json_reply
from pannier.fleet.status import Loaded
from pannier.settings import Settings

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_MOST_REQUESTS = 50


def _file(path: str, name: str, media_type: str) -> Route:
    async def send(http: HttpRequest) -> Response:
        content = files("pannier.api").joinpath("page", name).read_bytes()
        return Response(content, media_type=media_type, headers={"content-security-policy": _POLICY})

    return Route(path, send)


async def state(http: HttpRequest) -> Response:
    parts = backend(http)
    monitor = parts.monitor
    totals = {"prompt": monitor.prompt_tokens, "cached": monitor.cached_tokens, "output": monitor.output_tokens}
    return json_reply(
        {
            "version": __version__,
            "clock": time.monotonic(),
            "tokens": totals,
            "models": list(map(_model, parts.fleet.loaded())),
            "open": len(monitor.open),
            "requests": list(map(_request, list(monitor.open)[:_MOST_REQUESTS])),
            "recoveries": parts.fleet.recoveries.total(),
            "events": [_event(notice, parts.settings) for notice in monitor.events.newest_first()],
        }
    )


def _model(loaded: Loaded) -> dict[str, Any]:
    details = loaded.model.details()
    return {
        "name": loaded.model.name,
        "about": [details[key] for key in ("family", "parameter_size", "quantization_level") if details[key]],
        "context": loaded.context_tokens,
        "requests": loaded.requests,
        "expires_in": None if math.isinf(loaded.expires_at) else loaded.expires_at - time.time(),
        "shares": [
            {"id": share.id, "name": share.name, "capacity": share.capacity, "planned": share.total}
            | {"used": loaded.allocated.get(share.id, 0)}
            for share in loaded.plan.shares
        ],
    }


def _request(exchange: Exchange) -> dict[str, Any]:
    return {
        "route": exchange.path,
        "model": exchange.model,
        "seconds": time.monotonic() - exchange.started_s,
        "prompt": exchange.prompt_tokens,
        "output": exchange.output_tokens,
    }


def _event(notice: Notice, settings: Settings) -> dict[str, Any]:
    return {"time": notice.time, "text": without_folders(notice.text, settings), "alarming": notice.alarming}


routes = [
    _file("/ui", "page.html", "text/html"),
    _file("/ui/page.css", "page.css", "text/css"),
    _file("/ui/page.js", "page.js", "text/javascript"),
    Route("/ui/state", state),
]
