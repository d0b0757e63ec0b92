"""/v1/models."""

import asyncio
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api.http import backend, json_reply
from pannier.store.model import StoredModel


async def list_all(http: HttpRequest) -> Response:
    models = await asyncio.to_thread(backend(http).store.models)
    return json_reply({"object": "list", "data": [_entry(model.name, model) for model in models]})


async def retrieve(http: HttpRequest) -> Response:
    name = http.path_params["name"]
    return json_reply(_entry(name, backend(http).store.get(name)))


def _entry(name: str, model: StoredModel) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(model.modified), "owned_by": model.parsed_name.namespace}
