"""What the server does for its operator: it loads models at start, and reads its files again on SIGHUP."""

import asyncio
import logging
import math
import os
import signal
import ssl
import sys

from pannier.api.failures import explain
from pannier.api.http import Backend
from pannier.chat.request import Request
from pannier.errors import PannierError
from pannier.settings import Settings

log = logging.getLogger("pannier.fleet")  # so that the live page shows these too


async def preload(backend: Backend) -> None:
    """In the order given. A model that fails leaves the server running, since only a running one can pull it."""
    for name in backend.settings.preload:
        await _load(backend, name, math.inf)
        backend.preloading.discard(name)


async def _load(backend: Backend, name: str, keep_alive_s: float | None) -> None:
    try:
        async for _ in backend.service.generate(Request(name, (), keep_alive_s=keep_alive_s)):
            pass
    except Exception as error:
        log.error("Could not load %s: %s.", name, explain(error, backend.settings).message)


def check_certificate(settings: Settings) -> None:
    _load_certificate(settings, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))


def _load_certificate(settings: Settings, context: ssl.SSLContext) -> None:
    if settings.tls_cert is None:
        return
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise PannierError(
            f"cannot use PANNIER_TLS_CERT with PANNIER_TLS_KEY ({error.strerror}); "
            "give a PEM certificate and its own key, without a passphrase"
        ) from None


class Hangups:
    """Takes SIGHUP from the moment it is made. A file that cannot be used leaves what was read before."""

    def __init__(self) -> None:
        self._asked = asyncio.Event()
        self._has_terminal = os.isatty(2)
        if sys.platform != "win32":
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._received)

    async def obey(self, backend: Backend, tls: ssl.SSLContext | None) -> None:
        async with asyncio.TaskGroup() as loads:
            while await self._asked.wait():
                self._asked.clear()
                if tls:
                    _renew_certificate(backend.settings, tls)
                for name in _renew_model_settings(backend):
                    loads.create_task(_load(backend, name, None))

    def _received(self) -> None:
        if self._has_terminal and not os.isatty(2):  # its terminal was closed, which is the signal's older meaning
            signal.raise_signal(signal.SIGTERM)
        else:
            self._asked.set()


def _renew_certificate(settings: Settings, tls: ssl.SSLContext) -> None:
    try:
        check_certificate(settings)  # first, since a failure would leave the live context with half of a pair
        _load_certificate(settings, tls)
    except PannierError as error:
        log.error("The certificate stays as it was: %s.", error)
    else:
        log.info("Reloaded the certificate.")


def _renew_model_settings(backend: Backend) -> set[str]:
    """Return the loaded models whose settings have changed."""
    settings, variable = backend.settings, Settings.variables()["model_settings"].name
    try:
        fresh = Settings.from_env({variable: os.environ.get(variable, "")})
    except PannierError as error:
        log.error("The models' settings stay as they were: %s.", error)
        return set()
    loaded = {each.model.name for each in backend.fleet.loaded()}
    changed = {name for name in loaded if fresh.for_model(name) != settings.for_model(name)}
    settings.model_settings.clear()
    settings.model_settings.update(fresh.model_settings)
    log.info("Reloaded the settings of %d model(s).", len(fresh.model_settings))
    return changed
