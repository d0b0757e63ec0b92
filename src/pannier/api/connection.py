"""Limits on what one connection can hold, which ASGI gives no way to set."""

import asyncio
import math
import socket
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
PATIENCE_S = 60.0
PIECE_BYTES = 64 * 2**10  # a reply is written in pieces of this size, and the kernel holds no more that is unsent


class Connection(HttpToolsProtocol):
    """Drops a client that never finishes its headers, or that stops reading its reply."""

    _head_bytes: int | None = 0  # None between the end of the headers and the end of the body
    _head_deadline: asyncio.TimerHandle | None = None
    _read_deadline: asyncio.TimerHandle | None = None
    _lingers = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_deadline = self._drop_later()
        with suppress(AttributeError, OSError):  # Windows has no such option
            option = getattr(socket, "TCP_NOTSENT_LOWAT")  # noqa: B009 (nor has its type stub)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, option, PIECE_BYTES)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_deadline = self._head_deadline or self._drop_later()

    def on_headers_complete(self) -> None:
        _cancel(self._head_deadline)
        self._head_bytes = self._head_deadline = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def retire(self, within: float) -> None:
        """A reply that has begun can no longer say `Connection: close`, so its client may send one more request."""
        super().retire(within)
        if self.cycle and self.cycle.response_started and not self.cycle.response_complete:
            self._lingers, self.timeout_keep_alive = True, math.ceil(within)

    def shutdown(self) -> None:
        if not self._lingers:
            super().shutdown()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_deadline = self._drop_later()

    def resume_writing(self) -> None:
        _cancel(self._read_deadline)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_deadline)
        _cancel(self._read_deadline)
        super().connection_lost(exc)

    def _drop_later(self) -> asyncio.TimerHandle:
        return self.loop.call_later(PATIENCE_S, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
