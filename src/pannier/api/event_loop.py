"""The server's event loop: uvloop where there is one, and on Windows the only loop that can run children."""

import asyncio
import socket
import sys
from typing import Any

from uvicorn.loops.auto import auto_loop_factory

if sys.platform == "win32":
    _RETRY_S = 0.001

    class _Proactor(asyncio.IocpProactor):
        """asyncio closes the listening socket for good after any failed accept, as when a client leaves too soon."""

        def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
            return asyncio.ensure_future(self._next_client(listener))

        async def _next_client(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError:
                    if listener.fileno() < 0:
                        raise
                await asyncio.sleep(_RETRY_S)

    def new_loop() -> asyncio.AbstractEventLoop:
        loop = asyncio.ProactorEventLoop(_Proactor())
        loop.set_exception_handler(_log_unless_client_left)
        return loop

    def _log_unless_client_left(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio also reports each failed accept, and each failed shutdown of a socket that its client has reset."""
        source = repr(context.get("future") or context.get("handle"))
        expected = "accept_coro" in source or "_call_connection_lost" in source
        if not (expected and isinstance(context.get("exception"), OSError)):
            loop.default_exception_handler(context)

else:
    new_loop = auto_loop_factory()
