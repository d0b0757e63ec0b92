"""What happens around every route: access checks, cancelling when the client leaves, error replies, the record."""

import asyncio
import re
import time
from collections.abc import Awaitable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pannier.api.access import Access
from pannier.api.allowance import Allowance
from pannier.api.connection import PIECE_BYTES
from pannier.api.exchange import Exchange
from pannier.api.failures import Failure, explain
from pannier.api.http import Backend, json_reply
from pannier.api.keys.rules import Keys

_FAILURE_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_ROUTING_MESSAGES = {404: "no such route", 405: "this route does not take that method"}


class Front:
    """The ASGI application."""

    def __init__(self, router: ASGIApp, backend: Backend, access: Access) -> None:
        self._router = router
        self._backend = backend
        self._access = access
        self._allowance = Allowance()
        self._clients: set[_Client] = set()
        backend.keys.on_change = self._end_revoked

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A base URL that ends in a slash doubles it. This comes first, so that the access checks see the route's path.
        scope["path"] = re.sub("//+", "/", scope["path"])
        exchange = Exchange(scope["method"], scope["path"], scope["client"][0] if scope["client"] else "")
        scope.update(app=self, backend=self._backend, exchange=exchange, allowance=self._allowance)
        client = _Client(exchange, receive, send)
        self._clients.add(client)
        try:
            await self._route(scope, client)
        except (Exception, asyncio.CancelledError) as error:
            exchange.left = exchange.left or isinstance(error, ClientDisconnect)
            if not exchange.left:
                await self._refuse(error, scope, client)
        finally:
            self._clients.remove(client)
            self._allowance.release(exchange)
            self._backend.limiter.settle(exchange, time.monotonic())
            self._backend.monitor.record(exchange, getattr(scope.get("route"), "path", None))

    async def _route(self, scope: Scope, client: _Client) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self._access.check_site(headers)
        client.origin = headers.get("origin")
        if scope["method"] == "OPTIONS" and client.origin:
            await _preflight(headers)(scope, client.receive, client.send)
            return
        exchange, stored = client.exchange, self._backend.keys.current()
        exchange.key = self._access.identify(headers, stored)
        exchange.may_manage = self._access.may_manage(exchange.key, stored)
        self._access.authorize(scope["path"], exchange.key, stored)
        try:
            await self._router(scope, client.receive, client.send)
        finally:
            client.stop_watching()

    def _end_revoked(self, stored: Keys) -> None:
        """All that a removed key has open, but for a removal of a key, which may be its own."""
        for client in self._clients:
            key = client.exchange.key
            removes = client.exchange.method == "DELETE" and client.exchange.path.startswith("/api/keys/")
            if key and key.is_stored and key.sha256 not in stored and not removes:
                client.end(Failure(401, f'the key "{key.name}" was removed; ask the operator for a new one'))

    async def _refuse(self, error: BaseException, scope: Scope, client: _Client) -> None:
        if isinstance(error, HTTPException):
            failure = Failure(error.status_code, _ROUTING_MESSAGES.get(error.status_code, error.detail))
        else:
            failure = client.exchange.failure or explain(error, self._backend.settings)
        scope["exchange"].failure = failure
        reply = json_reply(failure.for_path(scope["path"]), failure.status)
        reply.headers.update(getattr(error, "headers", None) or _FAILURE_HEADERS.get(failure.status, {}))
        await reply(scope, client.receive, client.send)


def _preflight(headers: dict[str, str]) -> Response:
    # The origin is trusted by now, so it may send any header: each SDK release brings new ones.
    allowed = {
        "access-control-allow-methods": "GET, HEAD, POST, PATCH, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-max-age": "43200",
    }
    return Response(status_code=204, headers=allowed)


class _Client:
    """One request's end of the connection. Once the body is read, it cancels the request if the client leaves."""

    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        self.origin: str | None = None
        self.exchange = exchange
        self._receive = receive
        self._send = send
        self._request = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

    def send(self, message: Message) -> Awaitable[None]:
        # Not a coroutine: this runs for every token.
        if len(message.get("body", b"")) > PIECE_BYTES:
            return self._send_in_pieces(message)
        if not message.get("more_body"):
            self._note(message)
        return self._send(message)

    def end(self, failure: Failure) -> None:
        """Cancel the request, and tell the client why."""
        if self._request and not (self.exchange.finished or self.exchange.failure or self.exchange.left):
            self.exchange.failure = failure
            self._request.cancel()

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _send_in_pieces(self, message: Message) -> None:
        """Each piece waits for the client, so a slow one is seen to make progress, and one that is dropped is known."""
        body = message["body"]
        for start in range(0, len(body), PIECE_BYTES):
            await self._send({**message, "body": body[start : start + PIECE_BYTES], "more_body": True})
        await self.send({**message, "body": b""})

    def _note(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self.exchange.finished = True
            return
        self.exchange.status = message["status"]
        if self.origin:
            allowed = [(b"access-control-allow-origin", self.origin.encode("latin-1")), (b"vary", b"Origin")]
            message["headers"] = [*message["headers"], *allowed, (b"access-control-expose-headers", b"retry-after")]

    async def _watch(self) -> None:
        await self._receive()  # after the body, only the end of the exchange is left to hear
        if self._request and not self.exchange.finished:
            self.exchange.left = True
            self._request.cancel()
