"""Which models are loaded, who is using them, and for how long they stay."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pannier.engine.ipc import protocol
from pannier.errors import BusyError
from pannier.fleet.load_options import configured_options, merged
from pannier.fleet.loader import Loader
from pannier.fleet.resident import Resident, Runner
from pannier.fleet.session import Session
from pannier.fleet.status import Loaded
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.model import StoredModel

# A spare runner is started in a second with no request, to slow none; or after this long, to be there for a crash.
_SPARE_WITHIN_S = 20


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._residents: dict[object, Resident] = {}
        self._loader = Loader(settings, self._residents.values(), self._settle)
        self._replenishing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._loader.spare.replenish()

    async def close(self) -> None:
        if self._replenishing:
            self._replenishing.cancel()
        grace_s = self._settings.stall_timeout_s if self._settings.snapshot_disk_bytes else 0
        for resident in list(self._residents.values()):
            if resident.loading:
                resident.loading.cancel()
            if runner := resident.live_runner:
                await runner.process.stop(grace_s if runner.facts else 0)
        await self._loader.spare.close()
        await self._loader.budget.snapshots.close()

    @asynccontextmanager
    async def open(
        self, model: StoredModel, options: LoadOptions, keep_alive_s: float | None
    ) -> AsyncIterator[Session]:
        """Use a model, loading it if need be."""
        resident = self._resident_for(model, options, keep_alive_s)
        session = Session(resident, self._admit)
        resident.sessions.add(session)
        self._settle(resident)
        try:
            await session.connect()
            self._share_cores()
            yield session
        finally:
            resident.sessions.discard(session)
            resident.used_at = time.time()
            if resident.runner:
                resident.runner.sessions.discard(session)
            self._settle(resident)

    async def unload(self, model: StoredModel) -> None:
        """Return at once if requests are running: the model goes when they have finished."""
        if (resident := self._residents.get(_key(model))) and (runner := resident.live_runner):
            self._loader.drain(resident)
            if not runner.sessions:
                await asyncio.shield(runner.process.ended)

    def loaded(self) -> list[Loaded]:
        return [
            Loaded(
                resident.model,
                runner.plan,
                runner.context_tokens,
                _expires_at(resident, runner),
                len(runner.sessions),
                runner.process.pid,
                {share.id: runner.allocated.get(share.id, 0) + share.projector for share in runner.plan.shares},
            )
            for resident in self._residents.values()
            if (runner := resident.live_runner) and runner.facts and not runner.process.stopped
        ]

    @property
    def waiting(self) -> int:
        return sum(len(resident.waiting) for resident in self._residents.values())

    @property
    def recoveries(self) -> Counter[str]:
        return self._loader.recoveries

    @property
    def snapshot_bytes(self) -> int:
        return self._loader.budget.snapshots.size

    def _resident_for(self, model: StoredModel, options: LoadOptions, keep_alive_s: float | None) -> Resident:
        settings = self._settings
        resident = self._residents.get(_key(model))
        must_wait = resident is None or len(resident.sessions) >= _slots(resident)
        if must_wait and self._queued() >= settings.max_queue:
            raise BusyError(
                f"server busy, please try again. {self._queued()} requests are waiting already; "
                "send fewer at once, or raise OLLAMA_MAX_QUEUE"
            )
        if resident is None:
            chosen = settings.for_model(model.name)
            standing = configured_options(settings, chosen)
            resident = Resident(model, standing, settings.keep_alive_s, chosen.pinned, settings.stall_timeout_s)
            self._residents[_key(model)] = resident
        resident.model = model
        if keep_alive_s is not None:
            resident.keep_alive_s = keep_alive_s
        elif not resident.sessions and not _slots(resident):  # a new load, though the last runner may not be gone yet
            resident.keep_alive_s = settings.keep_alive_s
        if (options := merged(resident.options, options)) != resident.options:
            resident.options = options
            self._loader.drain(resident)
        return resident

    def _queued(self) -> int:
        """Requests that wait for a load, or for one of a loaded model's slots."""
        return sum(max(0, len(resident.sessions) - _slots(resident)) for resident in self._residents.values())

    async def _admit(self, resident: Resident, session: object) -> Runner:
        runner = resident.live_runner
        if runner and not runner.draining and not resident.loading:
            runner.sessions.add(session)
            return runner
        resident.waiting.add(session)
        try:
            while resident.loading and resident.loading.cancelling():
                await asyncio.wait([resident.loading])
            resident.loading = resident.loading or self._load(resident)
            runner = await asyncio.shield(resident.loading)
            runner.sessions.add(session)
            return runner
        finally:
            resident.waiting.discard(session)
            if resident.loading and not resident.waiting and not resident.loading.cancelling():
                resident.loading.cancel()

    def _load(self, resident: Resident) -> "asyncio.Task[Runner]":
        def finished(_: object) -> None:
            resident.loading = None
            self._replenishing = self._replenishing or asyncio.create_task(self._replenish())
            self._settle(resident)

        task = asyncio.create_task(self._loader.load(resident))
        task.add_done_callback(finished)
        return task

    async def _replenish(self) -> None:
        for _ in range(_SPARE_WITHIN_S):
            await asyncio.sleep(1)
            if not any(r.sessions or time.time() - r.used_at < 1 for r in self._residents.values()):
                break
        self._replenishing = None
        self._loader.spare.replenish()

    def _share_cores(self) -> None:
        """Threads wait for each other at every operation, so two models that each took all cores would crawl."""
        runners = [runner for resident in self._residents.values() if (runner := resident.live_runner)]
        busy = [runner for runner in runners if runner.sessions and runner.plan.host_share.layers]
        for runner in busy:
            if runner.sharing != len(busy):
                runner.sharing = len(busy)
                runner.process.send(protocol.Threads(max(1, runner.threads // len(busy))))

    def _settle(self, resident: Resident) -> None:
        """Bring a model's timer and its place here in line with who is using it."""
        if resident.expiry:
            resident.expiry.cancel()
        self._share_cores()
        runner = resident.live_runner
        if not (runner and resident.sessions):
            self._loader.note_idle()
        if runner and runner.draining:
            self._loader.drain(resident)
        elif resident.sessions or resident.loading:
            return
        elif runner is None:
            if self._residents.get(_key(resident.model)) is resident:
                del self._residents[_key(resident.model)]
        elif not resident.keep_alive_s and not resident.pinned:
            self._loader.drain(resident)
        elif math.isfinite(resident.keep_alive_s) and not resident.pinned:
            resident.expiry = asyncio.get_running_loop().call_later(resident.keep_alive_s, self._loader.drain, resident)


def _key(model: StoredModel) -> object:
    """Models that differ only in name, template or parameters share a runner."""
    return model.weights, model.projector, model.adapters


def _slots(resident: Resident) -> int:
    runner = resident.live_runner
    return runner.plan.shape.slots if runner and runner.facts and not runner.draining else 0


def _expires_at(resident: Resident, runner: Runner) -> float:
    if runner.draining:
        return time.time()
    if resident.pinned:
        return math.inf
    return (time.time() if resident.sessions else resident.used_at) + resident.keep_alive_s
