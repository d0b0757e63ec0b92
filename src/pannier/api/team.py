"""The routes behind `pannier keys` and `pannier usage`."""

import logging
import secrets
from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pannier.api.access import environment_keys
from pannier.api.failures import HttpError
from pannier.api.http import backend, exchange, is_local, json_reply, read
from pannier.api.keys import rules
from pannier.api.keys.rules import Key, Keys, Limit, Priority
from pannier.errors import InvalidRequestError
from pannier.settings import Settings

log = logging.getLogger("pannier.api")


class Terms(Struct, forbid_unknown_fields=True):
    """A misspelt limit is refused, since it would be no limit."""

    admin: bool | None = None
    priority: Priority | None = None
    parallel: Limit | None = None
    tokens_per_minute: Limit | None = None
    answer_tokens: Limit | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class NewKey(Terms, kw_only=True):
    name: str


async def list_keys(http: HttpRequest) -> Response:
    parts = backend(http)
    every = {**_lasting(parts.settings), **(parts.keys.current() or {})}
    return json_reply({"keys": list(map(_shown, every.values()))})


async def add_key(http: HttpRequest) -> Response:
    body, secret = await read(http, NewKey), f"pannier-{secrets.token_hex(24)}"
    key = Key(sha256=rules.digest(secret), created=datetime.now(UTC).isoformat(timespec="seconds"), **body.given())
    await _change(http, f"added the key {key.name}", lambda stored, environment: rules.added(stored, environment, key))
    reply = json_reply(_shown(key) | {"key": secret}, 201)
    reply.headers["cache-control"] = "no-store"
    return reply


async def change_key(http: HttpRequest) -> Response:
    terms = (await read(http, Terms)).given()
    return await _replace(http, "changed", lambda old: replace(old, **terms))


async def remove_key(http: HttpRequest) -> Response:
    return await _replace(http, "removed", lambda old: None)


async def _replace(http: HttpRequest, verb: str, new: Callable[[Key], Key | None]) -> Response:
    name = http.path_params["name"]

    def edit(stored: Keys, environment: Keys) -> Keys:
        old = rules.stored_key(stored, environment, name)
        return rules.replaced(stored, environment, old, new(old))

    await _change(http, f"{verb} the key {name}", edit)
    return json_reply({"status": "success"})


async def _change(http: HttpRequest, deed: str, edit: Callable[[Keys, Keys], Keys]) -> None:
    parts, account = backend(http), exchange(http)
    if not (account.key or is_local(http)):
        raise HttpError(403, "the first key decides who owns the server; add it on the server's own machine")
    await parts.keys.change(lambda stored: edit(stored, _lasting(parts.settings)))
    log.info("%s %s.", f"The key {account.key_name}" if account.key else "A client with no key", deed)


def _lasting(settings: Settings) -> Keys:
    """The keys of the environment. A private server's ends with its command, so it cannot be the admin that is left."""
    return {} if settings.is_private else environment_keys(settings)


def _shown(key: Key) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(key).items() if name != "sha256"}
    return fields | {"source": "file" if key.is_stored else "environment"}


async def usage(http: HttpRequest) -> Response:
    """An admin sees every key's, and any other key its own."""
    account = exchange(http)
    try:
        since = date.fromisoformat(http.query_params.get("since", date.min.isoformat()))
    except ValueError:
        raise InvalidRequestError("since is not a day; write it like 2027-01-31") from None
    rows = await backend(http).monitor.usage.rows(since, None if account.may_manage else account.key_name)
    return json_reply({"usage": rows})


routes = [
    Route("/api/keys", list_keys, methods=["GET"]),
    Route("/api/keys", add_key, methods=["POST"]),
    Route("/api/keys/{name:path}", change_key, methods=["PATCH"]),
    Route("/api/keys/{name:path}", remove_key, methods=["DELETE"]),
    Route("/api/usage", usage),
]
