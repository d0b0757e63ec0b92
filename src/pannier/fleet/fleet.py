"""The fleet's shell: gives each event to `decide`, and carries out the effects. It decides nothing itself."""

import asyncio
import itertools
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec.structs import replace

from pannier.errors import PannierError
from pannier.fleet.gauges import Gauges
from pannier.fleet.load_options import configured_options, with_model_settings
from pannier.fleet.overview import Node, running
from pannier.fleet.placing import Placer
from pannier.fleet.policy import effects, events
from pannier.fleet.policy.decide import decide
from pannier.fleet.policy.ledger import Ledger
from pannier.fleet.policy.state import Key, Limits, Phase, Standing, State
from pannier.fleet.session import Session
from pannier.fleet.snapshots import Snapshots
from pannier.fleet.spare import Spare
from pannier.fleet.status import Loaded, Stage, stage
from pannier.fleet.supervisor import Supervisor, Surroundings
from pannier.fleet.tasks import Tasks, explained
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.holding import Held
from pannier.store.model import StoredModel
from pannier.store.store import Store

log = logging.getLogger("pannier.fleet")

# A task that sets a list here is told the id of each request that it, or a task that it starts, opens.
opened_requests: ContextVar[list[int]] = ContextVar("opened_requests")


@dataclass(slots=True)
class _Resources:
    """What the shell holds for one of the state's models."""

    stored: StoredModel  # as it was last asked for
    held: Held | None = None
    supervisor: Supervisor | None = None
    unloaded: asyncio.Event = field(default_factory=asyncio.Event)


class Fleet:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._tasks, self._placer, self._spare = Tasks(), Placer(settings), Spare()
        self._snapshots = Snapshots(settings, self._tasks, self._tell, self._forget_snapshots)
        self._gauges = Gauges(settings, self._tasks)
        self._around = Surroundings(settings, self._placer, self._snapshots, self._spare, self._tasks, self._tell)
        limits = Limits(
            configured_options(settings),
            settings.keep_alive_s,
            settings.max_queue,
            settings.max_loaded_models,
            settings.eviction_wait_s,
        )
        self._state = State(limits, Ledger(self._snapshots.limit_bytes))
        self._resources: dict[Key, _Resources] = {}
        self._sessions: dict[int, Session] = {}
        self._ids = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def start(self) -> None:
        self._spare.replenish()

    async def close(self) -> None:
        self._closed = True
        if self._settings.snapshot_disk_bytes:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._save_all(), self._settings.stall_timeout_s)
        await self._tasks.close()
        await self._spare.close()
        await self._snapshots.close()
        for resources in self._resources.values():
            if resources.held:
                resources.held.release()

    @asynccontextmanager
    async def open(
        self, model: StoredModel, options: LoadOptions, keep_alive_s: float | None, client: str = ""
    ) -> AsyncIterator[Session]:
        """Use a model, loading it if need be."""
        key, chosen = model.weights_key, self._settings.for_model(model.name)
        model.read_ahead()  # so that it can still be listed if it is deleted
        session = Session(next(self._ids), self._tell)
        self._sessions[session.id] = session
        self._resources.setdefault(key, _Resources(model)).stored = model
        opened_requests.get([]).append(session.id)
        failed = False
        try:
            options = with_model_settings(options, chosen)
            self._tell(events.Arrived(session.id, key, model.name, client, options, keep_alive_s, chosen.pinned))
            await session.connect()
            yield session
        except Exception:
            failed = True
            raise
        finally:
            del self._sessions[session.id]
            self._tell(events.Left(session.id, failed))
            self._spare.note_use()
            if key not in self._state.models:  # it was refused at the door
                self._resources.pop(key, None)

    async def unload(self, model: StoredModel) -> None:
        """Return at once if requests are running: the model goes when they have finished."""
        self._tell(events.UnloadAsked(model.weights_key))
        known = self._state.models.get(model.weights_key)
        if known and known.runner and known.runner.phase is Phase.STOPPING:
            await self._resources[known.key].unloaded.wait()

    def loaded(self) -> list[Loaded]:
        found, now = [], time.monotonic()
        for model, runner in self._state.runners:
            supervisor = self._resources[model.key].supervisor
            if runner.is_ready and supervisor and (process := supervisor.process) and not process.ended.done():
                shares, stored = runner.plan.shares, self._resources[model.key].stored
                allocated = {share.id: supervisor.allocated.get(share.id, 0) + share.projector for share in shares}
                expires_at, requests = time.time() + model.expires_at(now) - now, len(model.having(Standing.ADMITTED))
                use = requests, process.pid, allocated, supervisor.held_tokens
                found.append(Loaded(stored, runner.plan, runner.context_tokens, expires_at, *use))
        return found

    async def nodes(self, *, wait: bool = False) -> list[Node]:
        """This machine, by a recent reading. A worker that serves a runner is not asked, and shows nothing free."""
        busy = {id_ for _, runner in self._state.runners for id_ in runner.plan.placement.device_ids}
        devices = await self._gauges.read(busy, self.snapshot_bytes, wait=wait)
        return [Node(socket.gethostname(), devices, list(map(running, self.loaded())))]

    def stage(self, request_id: int) -> Stage | None:
        session = self._sessions.get(request_id)
        return stage(self._state, request_id, session.connection) if session else None

    @property
    def interrupted(self) -> Counter[str]:
        """The requests that have lost a runner, by whether they `resumed` or `failed`."""
        return self._state.interrupted

    @property
    def serving(self) -> dict[str, bool]:
        return {"": True}

    @property
    def queued(self) -> int:
        """The requests that wait for a load or a slot."""
        return self._state.queued

    @property
    def recoveries(self) -> Counter[str]:
        return self._state.recoveries

    @property
    def snapshot_bytes(self) -> int:
        return self._state.ledger.snapshot_bytes

    def _tell(self, event: events.Event) -> None:
        if self._closed:
            return
        try:
            for effect in decide(self._state, event, time.monotonic()):
                self._carry_out(effect)
        except Exception as bug:  # effects may be lost, so nobody may go on waiting for one
            error = explained(bug)
            for session in self._sessions.values():
                session.fail(error)

    def _carry_out(self, effect: effects.Effect) -> None:
        tell = self._tell
        match effect:
            case effects.Admit(request_id, key, context_tokens):
                self._sessions[request_id].admit(self._supervisor(key).connection, context_tokens)
            case effects.Fail(request_id, error):
                self._sessions[request_id].fail(error)
            case effects.OpenFiles(key):
                self._tasks.start(self._open_files(key), lambda error: tell(events.FilesOpened(key, error)))
            case effects.CloseFiles(key):
                if held := self._resources.pop(key).held:
                    self._tasks.start(asyncio.to_thread(held.release), lambda error: log.warning("%s", error))
            case effects.Search():
                self._tasks.start(self._search(effect), lambda error: tell(events.Searched(error)))
            case effects.Start(key):
                self._start(effect, self._resources[key])
            case effects.ToRunner(key):
                self._supervisor(key).carry_out(effect)
            case effects.DropSnapshots(snapshot_ids):
                self._snapshots.drop(snapshot_ids)
            case effects.WakeAt(when):
                if self._timer:
                    self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(when - time.monotonic(), tell, events.Tick())
            case effects.Log(text, alarming):
                log.log(logging.WARNING if alarming else logging.INFO, "%s", text)

    def _supervisor(self, key: Key) -> Supervisor:
        supervisor = self._resources[key].supervisor
        assert supervisor
        return supervisor

    async def _open_files(self, key: Key) -> None:
        resources = self._resources[key]
        resources.held = await asyncio.to_thread(self._store.hold, resources.stored)
        self._tell(events.FilesOpened(key))

    async def _search(self, effect: effects.Search) -> None:
        key, held = effect.question.key, self._resources[effect.question.key].held
        assert held
        room = await asyncio.to_thread(
            self._placer.find, held.files, effect.question, self._snapshots.latest_tokens(key)
        )
        self._tell(events.Searched(room))

    def _start(self, start: effects.Start, resources: _Resources) -> None:
        assert resources.held
        supervisor = resources.supervisor = Supervisor(start, resources.stored.name, resources.held.files, self._around)
        unloaded = resources.unloaded = asyncio.Event()

        def ended(event: events.Exited) -> None:
            resources.supervisor = None
            unloaded.set()
            self._tell(replace(event, working=supervisor.connection.close()))

        async def supervise() -> None:
            ended(await supervisor.run())

        def failed(error: PannierError) -> None:
            ended(events.Exited(start.key, "crash", f"failed ({error})", str(error)))

        self._tasks.start(supervise(), failed)
        self._tasks.start(self._spare.replenish_when_quiet(lambda: bool(self._sessions)), lambda _: None)

    def _forget_snapshots(self, snapshot_ids: list[str]) -> None:
        for resources in self._resources.values():
            if snapshot_ids and resources.supervisor:
                resources.supervisor.forget(snapshot_ids)

    async def _save_all(self) -> None:
        supervised = [(each.supervisor, each.unloaded) for each in self._resources.values() if each.supervisor]
        for supervisor, _ in supervised:
            supervisor.stop()
        for _, unloaded in supervised:
            await unloaded.wait()
