"""Gives a model a runner: makes room, loads, and plans again when a device turns out to have less than it said."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

from pannier.devices.cores import thread_count
from pannier.devices.environment import runner_environment
from pannier.engine.ipc import protocol
from pannier.errors import DoesNotFitError, RunnerError
from pannier.fleet.attendant import Attendant
from pannier.fleet.budget import HostBudget
from pannier.fleet.placing import Placer
from pannier.fleet.resident import Resident, Runner
from pannier.fleet.room import Room, RoomFinder
from pannier.fleet.snapshots import snapshot_family, snapshot_kind
from pannier.fleet.spare import Spare
from pannier.planner.plan import HOST, Files, Plan
from pannier.settings import Settings
from pannier.store import layouts
from pannier.units import format_size

_LARGEST_GUESSED_POOL = 4096  # a pool starts with room for the latest conversation, but takes no layers for it
_ATTEMPTS = 12
_UNEXPLAINED_FAILURES = 3
_DRAIN_S = 120.0  # after this a busy model gives way all the same, and its answers go on when its turn comes again

log = logging.getLogger("pannier.fleet")


class Loader:
    def __init__(self, settings: Settings, residents: Collection[Resident], on_end: Callable[[Resident], None]) -> None:
        self.spare = Spare()
        self.budget = HostBudget(settings, residents)
        self.recoveries: Counter[str] = Counter()
        self._settings = settings
        self._placer = Placer(settings)
        self._finder = RoomFinder(settings, self._placer, residents)
        self._on_end = on_end
        self._turn = asyncio.Lock()  # first come, first loaded, so that no model starves
        self._freed = asyncio.Event()

    async def load(self, resident: Resident) -> Runner:
        """Return a ready runner that has admitted the sessions that wait for it."""
        await self._drained(resident)
        files = await asyncio.to_thread(layouts.runnable, resident.model, self._settings.cache_dir)
        if latest := self.budget.snapshots.latest(snapshot_family(files)):
            resident.min_tokens = resident.min_tokens or min(len(latest.tokens), _LARGEST_GUESSED_POOL)
        async with self._turn:
            unexplained = 0
            for _ in range(_ATTEMPTS):
                backoff = resident.backoff
                runner = await self._start(resident, files, await self._make_room(resident, files))
                if runner.facts:
                    runner.sessions |= resident.waiting
                    return runner
                failure = runner.process.failure
                unexplained += resident.backoff is backoff
                hopeless = runner.process.stalled or (failure and not failure.out_of_memory)
                if hopeless or unexplained == _UNEXPLAINED_FAILURES:
                    break
            raise RunnerError(_load_failure(resident, runner))

    def drain(self, resident: Resident, at_once: bool = False) -> None:
        """Admit nothing new to the model's runner, and end it with its last session."""
        if runner := resident.live_runner:
            runner.draining = True
            if (at_once or not runner.sessions) and not runner.process.stopped:
                runner.process.quit(resident.patience_s if runner.facts else 0)

    def note_idle(self) -> None:
        """Some model has no requests now, or no runner."""
        self._freed.set()

    async def _drained(self, resident: Resident) -> None:
        if runner := resident.live_runner:
            self.drain(resident)
            await asyncio.wait([runner.process.ended], timeout=_DRAIN_S)
            self.drain(resident, at_once=True)
        if resident.runner:
            await asyncio.shield(resident.runner.autopsy)

    async def _make_room(self, resident: Resident, files: Files) -> Room:
        """While busy models drain, another may fall idle and go in their place."""
        deadline = time.monotonic() + _DRAIN_S
        draining: list[Resident] = []  # on this load's account
        try:
            while True:
                self._freed.clear()
                room = await self._find(resident, files)
                _spare([other for other in draining if other not in room.victims])
                if not room.victims:
                    return room
                for victim in room.victims:
                    if (runner := victim.live_runner) and not runner.draining:
                        state = "once its requests have finished" if runner.sessions else "which is idle"
                        log.info("Evicting %s, %s, to make room for %s.", victim.model.name, state, resident.model.name)
                        draining.append(victim)
                    self.drain(victim, at_once=time.monotonic() >= deadline)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), max(1, deadline - time.monotonic()))
        finally:
            _spare(draining)

    async def _find(self, resident: Resident, files: Files) -> Room:
        try:
            return await self._finder.find(resident, files, resident.min_tokens, self.budget.snapshots.size)
        except DoesNotFitError:
            if not resident.min_tokens:
                raise
            resident.min_tokens = 0  # the one long request will be refused, and the others served
            return await self._find(resident, files)

    async def _start(self, resident: Resident, files: Files, room: Room) -> Runner:
        """Return the runner when it is ready, or has ended."""
        started, plan, settings = time.monotonic(), room.plan, self._settings
        kind = snapshot_kind(files, plan.shape)
        snapshots = await self.budget.snapshots.catalogue(kind)
        process = await self.spare.take()
        threads = resident.options.threads or settings.threads or thread_count()
        runner = resident.runner = Runner(process, files, plan, room.context_tokens, threads)
        attendant = Attendant(resident, runner, kind, self.budget.snapshots, self._finder)
        runner.autopsy = asyncio.create_task(self._examine(resident, runner))
        process.patience_s = settings.load_timeout_s
        process.expect_report()
        self.budget.snapshots.shrink()
        latest = self.budget.snapshots.latest(kind)
        rehearse = self._placer.needs_rehearsal(files, plan)
        process.send(
            protocol.Load(
                files,
                plan.placement,
                plan.shape,
                runner_environment(plan.placement) | resident.backoff.environment,
                threads,
                resident.options.use_mmap,
                rehearse,
                settings.speculation,
                snapshots,
                latest.id if latest else None,
                self.budget.largest_snapshot(),
                self.budget.checkpoints(),
                plan.workspace_bytes,
            )
        )
        if latest:
            attendant.deliver(latest.id)
        try:
            await asyncio.wait([attendant.ready, runner.autopsy], return_when=asyncio.FIRST_COMPLETED)
            if rehearse and runner.facts:
                await asyncio.to_thread(self._placer.remember_rehearsal, files, plan, process.pid)
        except asyncio.CancelledError:
            await process.stop()
            raise
        if runner.facts:
            process.patience_s = resident.patience_s
            log.info("Loaded %s in %.2f s: %s", resident.model.name, time.monotonic() - started, _summary(plan))
        return runner

    async def _examine(self, resident: Resident, runner: Runner) -> None:
        process = runner.process
        await asyncio.shield(process.ended)
        if process.stopped and not process.failure:
            log.info("Unloaded %s.", resident.model.name)
        else:
            self._learn(resident, runner, await asyncio.to_thread(self._placer.culprit, process.log, runner.plan))
        self._on_end(resident)

    def _learn(self, resident: Resident, runner: Runner, culprit: str | None) -> None:
        process, failure = runner.process, runner.process.failure
        device_id = (failure and failure.device_id) or culprit
        if failure and failure.out_of_memory and not device_id:
            device_id = next(iter(runner.plan.placement.device_ids), HOST)
        if device_id:
            in_a_step = runner.facts is not None and not runner.resizing
            resident.backoff = resident.backoff.after(runner.plan, device_id, in_a_step=in_a_step)
        if process.stalled and runner.facts:
            resident.patience_s *= 1.5  # in case it was only slow
        self.recoveries["device" if device_id else "stall" if process.stalled else "crash"] += 1
        blame = f", which is charged to {device_id}" if device_id else ""
        requests = len(resident.sessions)
        log.warning("The runner of %s %s%s; open requests: %d.", resident.model.name, process.fate, blame, requests)
        if not process.killed:
            logging.getLogger("pannier.llama").warning("%s", "\n".join(process.log.splitlines()[-6:]))


def _spare(residents: list[Resident]) -> None:
    """Call off evictions that are no longer needed, unless the model has a new load waiting or is going already."""
    for resident in residents:
        if (runner := resident.live_runner) and not resident.loading and not runner.process.stopped:
            runner.draining = False


def _load_failure(resident: Resident, runner: Runner) -> str:
    process, name = runner.process, resident.model.name
    if process.stalled:
        return f"loading '{name}' made no progress for {process.patience_s:g} s; raise OLLAMA_LOAD_TIMEOUT"
    if process.failure and not process.failure.out_of_memory:
        return process.failure.reason
    return f"loading '{name}' failed: its runner {process.fate} with {_summary(runner.plan)} See the server's log"


def _summary(plan: Plan) -> str:
    shares = ", ".join(
        f"{share.layers} layers ({format_size(share.total)}) on {share.name}" for share in plan.shares if share.total
    )
    return " ".join([f"{shares}, and a pool of {plan.shape.pool_tokens} tokens.", *plan.reasons])
