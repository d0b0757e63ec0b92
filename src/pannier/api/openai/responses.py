"""/v1/responses and /v1/responses/compact: the routes, which join a request to what is stored."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api.answers import Events, ask, thinking_if_able, whole
from pannier.api.body import encode
from pannier.api.http import Framing, Stream, backend, exchange, hold, json_reply, read
from pannier.api.openai import compaction
from pannier.api.openai.response_body import ResponseBody
from pannier.api.openai.response_items import Item
from pannier.api.openai.response_writer import ResponseWriter
from pannier.chat import jobs

_decode_item = msgspec.json.Decoder(Item).decode


async def create(http: HttpRequest) -> Response:
    body = await read(http, ResponseBody)
    earlier, added = _recalled(http, body)
    compacts = bool(added) and added[-1].type == "compaction_trigger"
    writer, events = await _start(http, body, earlier, added, compacts=compacts)
    if body.stream:
        return Stream(writer.stream(events), Framing(b"text/event-stream", writer.failed, writer.heartbeat))
    return json_reply(writer.whole(*await whole(events)))


async def compact(http: HttpRequest) -> Response:
    body = await read(http, ResponseBody)
    earlier, added = _recalled(http, body)
    writer, events = await _start(http, body, earlier, added, compacts=True)
    response = writer.whole(*await whole(events))
    output = [*map(compaction.as_output, compaction.standing([*earlier, *added])), *response["output"]]
    same = {name: response[name] for name in ("id", "created_at", "usage")}
    return json_reply(same | {"object": "response.compaction", "output": output})


async def _start(
    http: HttpRequest, body: ResponseBody, earlier: list[Item], added: list[Item], *, compacts: bool
) -> tuple[ResponseWriter, Events]:
    items = [*earlier, *added]
    request = await thinking_if_able(http, body.request(items))
    echo = body.echo(request, await jobs.options(request, backend(http).store.get(request.model)))
    if compacts:
        keep = partial(_keep, http, "", compaction.standing(items))
        events = compaction.summary(ask(http, compaction.request(request)))
    else:
        keep, events = partial(_keep, http, body.previous_response_id, added), ask(http, request)
    return ResponseWriter(echo, body.offer(items), keep if body.store else None, compacts=compacts), events


def _recalled(http: HttpRequest, body: ResponseBody) -> tuple[list[Item], list[Item]]:
    """The conversation up to the previous response, and the input with each reference replaced by its item."""
    size = 0

    def recall(id: str) -> list[Item]:
        nonlocal size
        stored = backend(http).responses.recall(exchange(http).owner, id)
        hold(http, size := size + sum(map(len, stored)))  # a short request could name one large item many times
        return list(map(_decode_item, stored))

    earlier = recall(body.previous_response_id)
    return earlier, [each for item in body.items() for each in (recall(item.id) if item.is_reference else [item])]


def _keep(http: HttpRequest, previous_id: str, inputs: Sequence[Item], id: str, outputs: list[dict[str, Any]]) -> bool:
    by_id = {item["id"]: encode(item) for item in outputs}
    return backend(http).responses.keep(exchange(http).owner, id, previous_id, list(map(encode, inputs)), by_id)
