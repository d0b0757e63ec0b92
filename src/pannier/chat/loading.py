"""Loads and unloads models for callers. Only an admin may disturb a model that others use."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pannier.chat import jobs
from pannier.chat.caller import Caller
from pannier.chat.sharing import Sharing
from pannier.errors import NotAllowedError
from pannier.fleet.interface import FleetLike
from pannier.fleet.session import Session
from pannier.options import Options, resolve
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.model import StoredModel


class Loader:
    def __init__(self, settings: Settings, fleet: FleetLike) -> None:
        self._settings, self._fleet = settings, fleet
        self._sharing = Sharing(settings.keep_alive_s)

    @asynccontextmanager
    async def open(
        self, model: StoredModel, options: Options, keep_alive_s: float | None, caller: Caller
    ) -> AsyncIterator[Session]:
        """A caller that may not disturb the model is answered by it as it is: load options change no answer."""
        names = self._loaded_as(model)
        load_options, granted_s = jobs.load_options(options), keep_alive_s
        if (wanted_s := self._wanted_by_others(model, names, caller)) is not None:
            load_options = LoadOptions() if names else jobs.load_options(resolve({}, model.parameters))
            granted_s = max(wanted_s, self._settings.keep_alive_s if keep_alive_s is None else keep_alive_s)
        self._sharing.begin(model.weights_key, caller.client, keep_alive_s)
        try:
            async with self._fleet.open(model, load_options, granted_s, caller.client) as session:
                yield session
        finally:
            self._sharing.end(model.weights_key, caller.client, time.monotonic())

    async def unload(self, model: StoredModel, caller: Caller) -> None:
        names = self._loaded_as(model)
        if self._wanted_by_others(model, names, caller) is None:
            await self._fleet.unload(model)
        elif names:
            raise NotAllowedError(f'others are using "{model.name}"; leave it loaded, or unload it with an admin key')

    def _loaded_as(self, model: StoredModel) -> list[str]:
        """The names under which its weights are in memory."""
        names = [each.model.name for each in self._fleet.loaded() if each.model.weights_key == model.weights_key]
        if not names:
            self._sharing.unloaded(model.weights_key)
        return names

    def _wanted_by_others(self, model: StoredModel, names: list[str], caller: Caller) -> float | None:
        """For how long, or None if the caller is free to do as it likes. The operator wants a pinned model."""
        if caller.is_admin:
            return None
        wanted_s = self._sharing.wanted_s(model.weights_key, caller.client, time.monotonic())
        pinned = any(self._settings.for_model(name).pinned for name in (model.name, *names))
        return 0.0 if wanted_s is None and pinned else wanted_s
