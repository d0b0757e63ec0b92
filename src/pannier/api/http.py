"""What every route needs: the server's parts, the request's body, and replies whole or streamed.

A route raises `pannier.errors` and never builds an error reply. It is cancelled when its client leaves.
"""

import asyncio
import io
import ipaddress
from collections.abc import AsyncGenerator, Callable
from compression import zstd
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pannier.api import allowance, body, connection
from pannier.api.body import encode
from pannier.api.exchange import Exchange
from pannier.api.failures import Failure, HttpError, explain
from pannier.api.keys.file import KeyFile
from pannier.api.limiter import Limiter
from pannier.api.monitor import Monitor
from pannier.api.response_store import ResponseStore
from pannier.chat.service import Service
from pannier.fleet.interface import FleetLike
from pannier.settings import Settings
from pannier.store.store import Store
from pannier.units import format_size

HEARTBEAT_S = 5.0


@dataclass(frozen=True, slots=True)
class Backend:
    """The server's long-lived parts."""

    settings: Settings
    store: Store
    fleet: FleetLike
    service: Service
    monitor: Monitor
    keys: KeyFile
    preloading: set[str] = field(default_factory=set)  # the models that are still to be loaded at start
    limiter: Limiter = field(default_factory=Limiter)
    responses: ResponseStore = field(default_factory=ResponseStore)


def backend(request: Request) -> Backend:
    found: Backend = request.scope["backend"]
    return found


def exchange(request: Request) -> Exchange:
    found: Exchange = request.scope["exchange"]
    return found


def is_local(request: Request) -> bool:
    """Whether the client may see the server's paths: it is on this machine, and not a proxy for another."""
    if request.client is None or any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip")):
        return False
    return ipaddress.ip_address(request.client.host).is_loopback


async def read[T](request: Request, kind: type[T]) -> T:
    """Read the body as JSON, whatever its Content-Type: `curl -d` calls it a form."""
    text = await read_bytes(request)
    if len(text) > allowance.LARGE_BYTES:
        return await asyncio.to_thread(body.parse, text, kind)
    return body.parse(text, kind)


async def read_bytes(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding in ("gzip", "x-gzip", "deflate", "br", "compress"):  # some clients put a charset here
        raise HttpError(415, f"the request body is compressed with {encoding}; send plain JSON, or use zstd")
    _check_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    try:
        async with asyncio.timeout(connection.PATIENCE_S) as patience:
            async for chunk in request.stream():
                chunks.append(chunk)
                hold(request, size := size + len(chunk))
                patience.reschedule(asyncio.get_running_loop().time() + connection.PATIENCE_S)
    except TimeoutError:
        raise HttpError(408, f"the request body stalled for {connection.PATIENCE_S:g} s; send it again") from None
    return await _unpacked(request, b"".join(chunks)) if encoding == "zstd" else b"".join(chunks)


async def _unpacked(request: Request, packed: bytes) -> bytes:
    """Piece by piece, since a few bytes can stand for any size."""
    pieces, size = [], 0
    try:
        with zstd.ZstdFile(io.BytesIO(packed)) as file:
            while piece := await asyncio.to_thread(file.read, allowance.LARGE_BYTES):
                pieces.append(piece)
                hold(request, size := size + len(piece))
    except zstd.ZstdError, EOFError:
        raise HttpError(
            400, "the request body is not whole zstd data; correct it, or leave out Content-Encoding"
        ) from None
    return b"".join(pieces)


def hold(request: Request, size: int) -> None:
    """Count the bytes that a request's input has reached against the limits."""
    _check_size(size)
    request.scope["allowance"].hold(exchange(request), size)


def _check_size(size: int) -> None:
    if size > body.MAX_BYTES:
        limit = format_size(body.MAX_BYTES)
        raise HttpError(413, f"the request body is over the limit of {limit}; send fewer or smaller inputs")


def json_reply(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json; charset=utf-8")


def line(value: Any) -> bytes:
    return encode(value) + b"\n"


def data(value: Any) -> bytes:
    """A server-sent event without a name."""
    return b"data: %b\n\n" % encode(value)


def event(kind: str, **fields: Any) -> bytes:
    """A server-sent event whose data repeats its name."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


@dataclass(frozen=True, slots=True)
class Framing:
    """How a dialect's stream is labelled, kept alive and ended by an error."""

    media_type: bytes
    error: Callable[[Failure], bytes]
    heartbeat: Callable[[], bytes] | None = None


NDJSON = Framing(b"application/x-ndjson", lambda failure: line(failure.for_ollama()))


class Stream(Response):
    """A streamed reply. Headers wait for the first chunk, so that an early error gets a true status."""

    def __init__(self, chunks: AsyncGenerator[bytes], framing: Framing = NDJSON) -> None:
        self._chunks = chunks
        self._framing = framing
        self._begun = False
        self._quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._relay(send)
        except (Exception, asyncio.CancelledError) as error:
            if not self._begun or scope["exchange"].left:
                raise
            scope["exchange"].failure = failure = scope["exchange"].failure or explain(error, scope["backend"].settings)
            await send({"type": "http.response.body", "body": self._framing.error(failure)})
        else:
            await self._begin(send)
            await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        heart = asyncio.create_task(self._beat(send, self._framing.heartbeat)) if self._framing.heartbeat else None
        try:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    if not self._begun:
                        await self._begin(send)
                    self._quiet = False
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            if heart:
                heart.cancel()

    async def _begin(self, send: Send) -> None:
        if not self._begun:
            self._begun = True
            headers = [
                (b"content-type", self._framing.media_type),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _beat(self, send: Send, heartbeat: Callable[[], bytes]) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(HEARTBEAT_S)
            if self._quiet:
                await self._begin(send)
                await send({"type": "http.response.body", "body": heartbeat(), "more_body": True})


async def progress_reply(steps: AsyncGenerator[Any], *, stream: bool) -> Response:
    """Reply with a line per step or, without `stream`, with the last step alone."""
    if stream:
        return Stream(_lines(steps))
    last = None
    async with aclosing(steps):
        async for step in steps:
            last = step
    return json_reply(last)


async def _lines(values: AsyncGenerator[Any]) -> AsyncGenerator[bytes]:
    async with aclosing(values):
        async for value in values:
            yield line(value)
