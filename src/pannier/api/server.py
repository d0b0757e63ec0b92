"""Runs the server: its socket, its log, and its end."""

import asyncio
import logging
import math
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from pannier import __version__
from pannier.address import Address
from pannier.api import listeners
from pannier.api.access import check_binding
from pannier.api.app import application, running
from pannier.api.connection import Connection
from pannier.api.event_loop import new_loop
from pannier.api.http import Backend
from pannier.api.keys.file import KeyFile
from pannier.api.operations import Hangups, check_certificate
from pannier.fleet.fleet import Fleet
from pannier.fleet.interface import MakeFleet
from pannier.settings import Settings

log = logging.getLogger("pannier.api")

_IDLE_CONNECTION_S = 120  # longer than clients keep theirs, so that none is closed under a request
_LAST_WORDS_S = 1.0
_HANDOVER_S = 1  # for a connection that was accepted just before the end to send its request
_DESCRIPTOR_LIMITS = (1 << 16, 10240)  # macOS may refuse more than the second, whatever its hard limit says


def serve(settings: Settings, listener: socket.socket | None = None, make_fleet: MakeFleet = Fleet) -> None:
    """Serve until SIGTERM or SIGINT, then let open requests finish. A listener takes the place of the address."""
    inherited = [] if listener else listeners.inherited()
    if inherited:
        settings = replace(settings, address=listeners.widest_address(inherited))
    check_binding(settings, KeyFile(settings.state_dir).current())
    check_certificate(settings)
    _start_logging(settings.debug)
    _raise_descriptor_limit()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    sockets = inherited or [listener or listeners.listen(settings.address)]
    with ExitStack() as stack:
        for each in map(stack.enter_context, sockets):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token must not wait for an ACK
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(_serve(settings, sockets, make_fleet, hands_over=bool(inherited)))


async def _serve(settings: Settings, sockets: list[socket.socket], make_fleet: MakeFleet, *, hands_over: bool) -> None:
    hangups = Hangups()
    async with running(settings, make_fleet) as backend:
        server = _Server(configuration(backend))
        server.config.timeout_lame_duck = _HANDOVER_S if hands_over else 0
        server.config.load()
        for each in sockets:
            url = Address("https" if settings.tls_cert else "http", *each.getsockname()[:2]).url
            log.info("Pannier %s is listening on %s; its live page is %s/ui.", __version__, url, url)
        if (stored := backend.keys.current()) is not None:
            log.info("Requests need a key; %s has %d.", backend.keys.path, len(stored))
        reloading = asyncio.create_task(hangups.obey(backend, server.config.ssl))
        try:
            await server.serve(sockets)
        finally:
            reloading.cancel()
    log.info("Stopped.")


class _Server(uvicorn.Server):
    """Ends with status 0 after a signal, where uvicorn would raise the signal again before the runners are stopped."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            log.info("Stopping once %d open request(s) have finished; Ctrl+C stops at once.", count)
        for server in self.servers:  # with socket activation, new connections wait for the next server from now on
            server.close()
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


def _raise_descriptor_limit() -> None:
    """Each connection and each snapshot takes one, and the usual soft limit is 1,024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for limit in _DESCRIPTOR_LIMITS:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit if hard < 0 else min(limit, hard)), hard))
                return


def _start_logging(debug: bool) -> None:
    # Libraries stay at WARNING even when debugging: their lower levels print URLs with credentials.
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    logging.getLogger("pannier").setLevel(logging.DEBUG if debug else logging.INFO)
