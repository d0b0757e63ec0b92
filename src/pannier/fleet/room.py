"""Finds room for a model among those that are loaded. It only looks; the loader acts."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from pannier.errors import BusyError, DoesNotFitError
from pannier.fleet import eviction
from pannier.fleet.placing import Placer
from pannier.fleet.resident import Resident, Runner
from pannier.planner.plan import Device, Files, Plan, worker_of
from pannier.settings import Settings


@dataclass(frozen=True, slots=True)
class Room:
    plan: Plan
    victims: list[Resident]
    context_tokens: int


class RoomFinder:
    def __init__(self, settings: Settings, placer: Placer, residents: Collection[Resident]) -> None:
        self._max_loaded = settings.max_loaded_models
        self._placer = placer
        self._residents = residents

    async def find(self, resident: Resident, files: Files, min_tokens: int, snapshot_bytes: int) -> Room:
        """A model's own runner, if it has one, counts as gone. One that can never fit is refused."""
        return await asyncio.to_thread(self._find, resident, files, min_tokens, snapshot_bytes, self._loaded())

    async def grown(self, resident: Resident, runner: Runner, wanted_tokens: int, snapshot_bytes: int) -> Plan | None:
        """The runner's plan with a larger pool, as near what is wanted as the free memory allows."""
        return await asyncio.to_thread(self._grown, resident, runner, wanted_tokens, snapshot_bytes, self._loaded())

    def _loaded(self) -> dict[Resident, Plan]:
        """The plans of the live runners, in the order of eviction: idle before busy, least recently used first."""
        ordered = sorted(self._residents, key=lambda resident: (bool(resident.sessions), resident.used_at))
        return {resident: runner.plan for resident in ordered if (runner := resident.live_runner)}

    def _probe(self, loaded: dict[Resident, Plan]) -> list[Device]:
        return self._placer.probe(
            {id_ for plan in loaded.values() for id_ in plan.placement.device_ids if worker_of(id_)}
        )

    def _find(
        self, resident: Resident, files: Files, min_tokens: int, snapshot_bytes: int, loaded: dict[Resident, Plan]
    ) -> Room:
        probed = self._probe(loaded)
        options = resident.backoff.applied_to(resident.options)
        others = [other for other in loaded if other is not resident]
        evictable = [other for other in others if not other.pinned]
        surplus = len(others) + 1 - (self._max_loaded or len(others) + 1)
        if surplus > len(evictable):
            raise BusyError(
                f"server busy, please try again. All {self._max_loaded} places for models are taken by pinned ones; "
                "unpin one or raise OLLAMA_MAX_LOADED_MODELS"
            )

        def devices(victims: list[Resident]) -> list[Device]:
            staying = [loaded[other] for other in others if other not in victims]
            leaving = [plan for other, plan in loaded.items() if other in victims or other is resident]
            return resident.backoff.limit(eviction.available(probed, staying, leaving, snapshot_bytes))

        def plan(victims: list[Resident]) -> Plan:
            return self._placer.plan(files, devices(victims), options, min_tokens)

        ideal = plan(evictable)
        if not ideal.fits:
            raise DoesNotFitError(f"model '{resident.model.name}' does not fit: {' '.join(ideal.reasons)}")
        victims = eviction.fewest(evictable, lambda some: len(some) >= surplus and eviction.as_good(plan(some), ideal))
        context = ideal.context
        if context < ideal.trained_tokens:
            context = max(context, self._placer.largest_context(files, devices(evictable), options))
        return Room(ideal if victims == evictable else plan(victims), victims, min(context, ideal.trained_tokens))

    def _grown(
        self, resident: Resident, runner: Runner, wanted_tokens: int, snapshot_bytes: int, loaded: dict[Resident, Plan]
    ) -> Plan | None:
        plan = runner.plan
        devices = eviction.available(self._probe(loaded), list(loaded.values()), [], snapshot_bytes)
        devices = resident.backoff.limit(devices, held=plan)
        pool_tokens = 1 << (wanted_tokens - 1).bit_length()
        while pool_tokens > plan.shape.pool_tokens:
            if grown := self._placer.grown(runner.files, plan, devices, pool_tokens):
                return grown
            pool_tokens //= 2
        return None
