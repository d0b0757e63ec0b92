"""Runs the server: its socket, its log, and its end."""

import asyncio
import errno
import logging
import math
import signal
import socket
import ssl
import sys
from contextlib import suppress
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from pannier import __version__
from pannier.api.access import check_binding
from pannier.api.app import application, running
from pannier.api.connection import Connection
from pannier.api.event_loop import new_loop
from pannier.api.http import Backend
from pannier.errors import PannierError
from pannier.settings import Settings

log = logging.getLogger("pannier.api")

_IDLE_CONNECTION_S = 120  # longer than clients keep theirs, so that none is closed under a request
_LAST_WORDS_S = 1.0
_DESCRIPTOR_LIMITS = (1 << 16, 10240)  # macOS may refuse more than the second, whatever its hard limit says


def serve(settings: Settings, listener: socket.socket | None = None) -> None:
    """Serve until SIGTERM or SIGINT, then let open requests finish. A listener takes the place of the address."""
    check_binding(settings)
    _check_certificate(settings)
    _start_logging(settings.debug)
    _raise_descriptor_limit()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    listener = listener or _listen(settings)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token must not wait for an ACK
    with listener, asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_serve(settings, listener))


async def _serve(settings: Settings, listener: socket.socket) -> None:
    async with running(settings) as backend:
        server = _Server(configuration(backend))
        host, port = listener.getsockname()[:2]
        url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Pannier %s is listening on %s; its live page is %s/ui.", __version__, url, url)
        await server.serve([listener])
    log.info("Stopped.")


class _Server(uvicorn.Server):
    """Ends with status 0 after a signal, where uvicorn would raise the signal again before the runners are stopped."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            log.info("Stopping once %d open request(s) have finished; Ctrl+C stops at once.", count)
        await super().shutdown(sockets)
        if unfinished := self.server_state.tasks:
            for task in unfinished:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(unfinished, timeout=_LAST_WORDS_S)  # each tells its client why it ends


def configuration(backend: Backend) -> uvicorn.Config:
    settings = backend.settings
    return uvicorn.Config(
        application(backend),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        headers=[("server", f"pannier/{__version__}"), ("x-content-type-options", "nosniff")],
        timeout_keep_alive=_IDLE_CONNECTION_S,
        timeout_graceful_shutdown=None if math.isinf(settings.drain_timeout_s) else math.ceil(settings.drain_timeout_s),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.address.host, settings.address.port
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 where there is both
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PannierError(
                f"port {port} on {host} is already in use, perhaps by Ollama or another Pannier; "
                f"stop that server, or choose another port with OLLAMA_HOST={host}:PORT"
            ) from None
        raise PannierError(f"cannot listen on {host}, port {port}: {error.strerror}; check OLLAMA_HOST") from None


def _raise_descriptor_limit() -> None:
    """Each connection and each snapshot takes one, and the usual soft limit is 1,024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for limit in _DESCRIPTOR_LIMITS:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit if hard < 0 else min(limit, hard)), hard))
                return


def _check_certificate(settings: Settings) -> None:
    if settings.tls_cert is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise PannierError(
            f"cannot use PANNIER_TLS_CERT with PANNIER_TLS_KEY ({error.strerror}); "
            "give a PEM certificate and its own key, without a passphrase"
        ) from None


def _start_logging(debug: bool) -> None:
    # Libraries stay at WARNING even when debugging: their lower levels print URLs with credentials.
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    logging.getLogger("pannier").setLevel(logging.DEBUG if debug else logging.INFO)
