"""Puts the server's parts together."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.routing import Router

from pannier.api import anthropic, ollama, openai, team, ui, vectors
from pannier.api.access import Access
from pannier.api.front import Front
from pannier.api.http import Backend
from pannier.api.keys.file import KeyFile
from pannier.api.metrics import Metrics
from pannier.api.monitor import Monitor
from pannier.api.operations import preload
from pannier.api.usage import UsageLog
from pannier.chat.service import Service
from pannier.fleet.fleet import Fleet
from pannier.fleet.interface import MakeFleet
from pannier.settings import Settings
from pannier.store.store import Store

ROUTES = [route for module in (ollama, openai, anthropic, vectors, team, ui) for route in module.routes]


def application(backend: Backend) -> Front:
    return Front(Router(ROUTES), backend, Access(backend.settings, socket.gethostname()))


def assemble(settings: Settings, make_fleet: MakeFleet = Fleet) -> Backend:
    """The parts, none of them started."""
    store = Store(settings.models_dir, settings.cache_dir, keep_unused=settings.no_prune)
    fleet = make_fleet(settings, store)
    monitor = Monitor(Metrics(fleet), UsageLog(settings.state_dir))
    service, keys = Service(settings, store, fleet), KeyFile(settings.state_dir)
    return Backend(settings, store, fleet, service, monitor, keys, set(settings.preload))


@asynccontextmanager
async def running(settings: Settings, make_fleet: MakeFleet = Fleet) -> AsyncIterator[Backend]:
    """Start the parts. At the end, store the last usage and stop every runner."""
    backend = assemble(settings, make_fleet)
    await asyncio.to_thread(backend.store.tidy)
    logging.getLogger("pannier.fleet").addHandler(backend.monitor)
    await backend.fleet.start()
    writing, loading = asyncio.create_task(backend.monitor.usage.keep_writing()), asyncio.create_task(preload(backend))
    try:
        yield backend
    finally:
        loading.cancel()
        backend.monitor.usage.close()
        await asyncio.wait([writing, loading])
        await backend.fleet.close()
