"""The page's files, and the state that it polls. The state holds no prompt, key or address of a client."""

import asyncio
import hashlib
import time
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from pannier import __version__
from pannier.api import previews
from pannier.api.exchange import Exchange
from pannier.api.failures import without_folders
from pannier.api.http import Backend, backend, exchange, json_reply
from pannier.chat.capabilities import capabilities
from pannier.errors import NotFoundError, PannierError
from pannier.fleet.overview import weights_label
from pannier.settings import Settings
from pannier.store.model import StoredModel

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "referrer-policy": "same-origin",
    "x-dns-prefetch-control": "off",  # or a link that a model writes would be looked up unasked
    "cache-control": "no-cache",
}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_MOST_REQUESTS = 50


@cache
def _files() -> dict[str, bytes]:
    """Read together, so that an upgrade under a running server does not mix two versions."""
    found = files("pannier.api").joinpath("page").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _MEDIA_TYPES}


async def file(http: HttpRequest) -> Response:
    name = http.path_params.get("name", "page.html")
    if (content := _files().get(name)) is None:
        raise NotFoundError("the page has no such file; open /ui")
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if http.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_MEDIA_TYPES[name.rpartition(".")[2]], headers=headers)


async def without_slash(http: HttpRequest) -> Response:
    return RedirectResponse("../ui")  # relative, since a proxy may have a prefix


async def state(http: HttpRequest) -> Response:
    parts, asker = backend(http), exchange(http)
    nodes, monitor = await parts.fleet.nodes(), parts.monitor
    events = monitor.events.newest_first()
    return json_reply(
        {
            "version": __version__,
            "clock": time.monotonic(),
            "owner": asker.owner,
            "may_manage": asker.may_manage,
            "tokens": {
                "prompt": monitor.prompt_tokens,
                "cached": monitor.cached_tokens,
                "output": monitor.output_tokens,
            },
            "nodes": nodes,
            "open": len(monitor.open),
            "requests": [_request(each, parts) for each in islice(monitor.open, _MOST_REQUESTS)],
            "interrupted": parts.fleet.interrupted,
            "events": [replace(each, text=without_folders(each.text, parts.settings)) for each in events],
        }
    )


def _request(request: Exchange, parts: Backend) -> dict[str, Any]:
    """A request for several choices shows the state of the first that is open."""
    stages = filter(None, map(parts.fleet.stage, parts.monitor.open[request]))
    return {
        "id": repr(request.started_s),
        "route": request.path,
        "model": request.model,
        "stage": next(stages, "decode" if request.output_tokens else "preparing"),
        "seconds": time.monotonic() - request.started_s,
        "prompt": request.prompt_tokens,
        "output": request.output_tokens,
    }


async def models(http: HttpRequest) -> Response:
    parts = backend(http)
    rows = await asyncio.to_thread(lambda: [_stored(model, parts.settings) for model in parts.store.models()])
    return json_reply({"models": rows})


def _stored(model: StoredModel, settings: Settings) -> dict[str, Any]:
    row = {"name": model.name, "digest": model.digest, "size": model.size, "about": [], "capabilities": []}
    try:
        model.require_whole()
        details = model.details()
        row["about"] = [details[key] for key in ("family", "parameter_size", "quantization_level") if details[key]]
        return row | {"weights": weights_label(model), "capabilities": capabilities(model, settings)}
    except PannierError as error:
        return row | {"problem": without_folders(str(error), settings)}


routes = [
    Route("/ui", file),
    Route("/ui/", without_slash),
    Route("/ui/page/{name}", file),
    Route("/ui/state", state),
    Route("/ui/models", models),
    Route("/ui/plan", previews.stored, methods=["POST"]),
    Route("/ui/offer", previews.offered, methods=["POST"]),
]
