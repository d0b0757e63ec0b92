"""Puts the server's parts together."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.routing import Router

from pannier.api import anthropic, ollama, openai, ui, vectors
from pannier.api.access import Access
from pannier.api.front import Front
from pannier.api.http import Backend
from pannier.api.metrics import Metrics
from pannier.api.monitor import Monitor
from pannier.chat.service import Service
from pannier.fleet.fleet import Fleet
from pannier.settings import Settings
from pannier.store.store import Store

ROUTES = [route for module in (ollama, openai, anthropic, vectors, ui) for route in module.routes]


def application(backend: Backend) -> Front:
    return Front(Router(ROUTES), backend, Access(backend.settings, socket.gethostname()))


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Backend]:
    """Start the parts, and stop every runner at the end."""
    store = Store(settings.models_dir, settings.cache_dir, keep_unused=settings.no_prune)
    await asyncio.to_thread(store.tidy)
    fleet = Fleet(settings, store)
    monitor = Monitor(Metrics(fleet))
    logging.getLogger("pannier.fleet").addHandler(monitor)
    await fleet.start()
    try:
        yield Backend(settings, store, fleet, Service(settings, store, fleet), monitor)
    finally:
        await fleet.close()
