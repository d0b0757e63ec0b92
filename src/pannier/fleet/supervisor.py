"""One runner from its start to its end: turns the fleet's effects into commands, and its reports into events."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from pannier.devices.cores import thread_count
from pannier.devices.environment import runner_environment
from pannier.engine.ipc import protocol
from pannier.fleet.channels import RunnerConnection
from pannier.fleet.placing import Placer
from pannier.fleet.policy import effects, events
from pannier.fleet.policy.watchdog import Watchdog
from pannier.fleet.process import RunnerProcess
from pannier.fleet.snapshots import Snapshots, snapshot_kind
from pannier.fleet.spare import Spare
from pannier.fleet.status import summary
from pannier.fleet.tasks import Tasks
from pannier.planner.plan import Files, worker_of
from pannier.settings import Settings

_WORKER_SILENCE_S = 10.0  # a load that is blocked for this long is taken to wait for a worker that is gone

log = logging.getLogger("pannier.fleet")


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What all supervisors share."""

    settings: Settings
    placer: Placer
    snapshots: Snapshots
    spare: Spare
    tasks: Tasks
    tell: Callable[[events.Event], None]


class Supervisor:
    """Starts the process, watches its progress, and finds out why it ended."""

    def __init__(self, start: effects.Start, name: str, files: Files, around: Surroundings) -> None:
        self.connection = RunnerConnection(self.send)
        self._kind = snapshot_kind(files, start.plan.shape)
        self.process: RunnerProcess | None = None
        self.allocated: dict[str, int] = {}  # bytes by device id, as llama.cpp counts them
        self._start, self._key, self._name, self._files, self._around = start, start.key, name, files, around
        self._threads = start.options.threads or around.settings.threads or thread_count()
        self._loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._awaited: protocol.Command | None = None  # a Load, a Resize or a Quit that it has not finished
        self._watchdog, self._blocked_watchdog = Watchdog(), Watchdog()
        self._held_tokens = 0
        self._abandoned = False  # stopped before it had loaded
        self._stalled = self._timed_out = False
        self._failure: protocol.Failed | None = None

    @property
    def held_tokens(self) -> int:
        """Of the pool, as of the latest step. No step follows the last request's cancellation."""
        return self._held_tokens if self.connection.channels else 0

    async def run(self) -> events.Exited:
        """Returns once the process is gone, whatever happens."""
        try:
            self.process = process = await self._around.spare.take()
            process.listener = self._receive
            async with asyncio.TaskGroup() as group:
                helpers = group.create_task(self._load(process)), group.create_task(self._watch(process))
                await asyncio.shield(process.ended)
                for task in helpers:
                    task.cancel()
            return await self._post_mortem(process)
        finally:
            if self.process:
                await self.process.stop()

    def carry_out(self, effect: effects.ToRunner) -> None:
        match effect:
            case effects.Stop():
                self.stop()
            case effects.Resize(_, plan):
                self.send(protocol.Resize(plan.shape, plan.workspace_bytes, keep_draft=plan.draft is not None))
            case effects.KeepPool():
                self.send(protocol.KeepPool())
            case effects.RefuseLonger(_, tokens, reason):
                self.send(protocol.RefuseLonger(tokens, reason))
            case effects.Lend(_, loan_bytes):
                self.send(protocol.Lend(loan_bytes))
            case effects.ShareCores(_, between):
                self.send(protocol.Threads(max(1, self._threads // between)))

    def send(self, command: protocol.Command) -> None:
        if isinstance(command, protocol.Load | protocol.Resize | protocol.Quit):
            self._awaited = command
            self._watchdog.restart()
        if self.process:
            self.process.send(command)

    def forget(self, snapshot_ids: list[str]) -> None:
        """A runner that has not been sent its Load gets a catalogue without them."""
        if self._awaited or self._loaded.done():
            self.send(protocol.Forget(snapshot_ids))

    def stop(self) -> None:
        """A runner that has loaded saves its snapshots first."""
        if self._loaded.done():
            self.send(protocol.Quit())
            return
        self._abandoned = True
        if self.process:
            self.process.kill()

    async def _load(self, process: RunnerProcess) -> None:
        if self._abandoned:
            process.kill()
            return
        started, start, plan, around = time.monotonic(), self._start, self._start.plan, self._around
        rehearse = around.placer.needs_rehearsal(self._files, plan)
        self.send(
            protocol.Load(
                self._files,
                plan.placement,
                plan.shape,
                runner_environment(plan.placement) | start.backoff.environment,
                self._threads,
                start.options.use_mmap,
                rehearse,
                around.settings.speculation,
                await around.snapshots.catalogue(self._kind),
                around.snapshots.largest_bytes,
                plan.workspace_bytes,
                plan.draft,
                around.settings.device_sampling,
            )
        )
        await asyncio.shield(self._loaded)
        if rehearse:
            await asyncio.to_thread(around.placer.remember_rehearsal, self._files, plan, process.pid)
        log.info("Loaded %s in %.2f s: %s", self._name, time.monotonic() - started, summary(plan))
        around.tell(events.Ready(self._key))

    def _receive(self, report: protocol.Report) -> None:
        around = self._around
        match report:
            case protocol.Stepped(outputs, held_tokens):
                self._held_tokens = held_tokens
                self._watchdog.progressed()
                for channel_id, output in outputs:
                    self.connection.deliver(channel_id, output)
            case protocol.Running(ids):
                self.connection.running = ids
            case protocol.Progress(slow):
                self._watchdog.progressed(slow_next=slow)
                self._blocked_watchdog.progressed(slow_next=slow)
            case protocol.Counted():
                self.connection.deliver(report.id, report)
            case protocol.Tokenized() | protocol.Detokenized() | protocol.Embedded() | protocol.Refused():
                self.connection.deliver(report.id, report)
                if not any(channel.needs_steps for channel in self.connection.channels.values()):
                    self._watchdog.restart()
            case protocol.Ready(facts, allocated):
                self.connection.facts, self.allocated = facts, allocated
                self._awaited = self._awaited if isinstance(self._awaited, protocol.Quit) else None
                if self._loaded.done():
                    self._watchdog.restart()
                    around.tell(events.Ready(self._key))
                else:
                    self._watchdog = Watchdog()  # a slow load says nothing about the steps
                    self._loaded.set_result(None)
            case protocol.Failed():
                self._failure = report
            case protocol.PoolShort(wanted_tokens, required_tokens):
                around.tell(events.PoolShort(self._key, wanted_tokens, required_tokens))
            case protocol.Repaid():
                around.tell(events.Repaid(self._key))
            case protocol.Saved():
                self._watchdog.restart()
                around.snapshots.take(
                    self._key, self._kind, report, lambda: self.send(protocol.Kept(report.snapshot.id))
                )
            case protocol.Forget(snapshot_ids):
                around.snapshots.discard(snapshot_ids)
            case protocol.Wanted(snapshot_id):
                around.tasks.start(
                    self._deliver(snapshot_id), lambda _: self.send(protocol.Delivered(snapshot_id, None))
                )

    async def _deliver(self, snapshot_id: str) -> None:
        self.send(protocol.Delivered(snapshot_id, await self._around.snapshots.locate(snapshot_id)))

    async def _watch(self, process: RunnerProcess) -> None:
        settings, slowness = self._around.settings, self._start.backoff.slowness
        interval_s = min(1.0, settings.stall_timeout_s / 4, settings.load_timeout_s / 4)
        has_workers, activity = any(map(worker_of, self._start.plan.placement.device_ids)), None
        while not (self._stalled or self._timed_out):
            await asyncio.sleep(interval_s)
            if isinstance(self._awaited, protocol.Load):
                self._timed_out = self._watchdog.tick(interval_s, settings.load_timeout_s)
                if has_workers and activity == (activity := process.activity()):
                    patience_s = min(_WORKER_SILENCE_S, settings.stall_timeout_s) * slowness
                    self._stalled = self._blocked_watchdog.tick(interval_s, patience_s)
                else:
                    self._blocked_watchdog.restart()
            elif self._awaited or self.connection.channels:
                self._stalled = self._watchdog.tick(interval_s, settings.stall_timeout_s * slowness)
            else:
                self._watchdog.restart()
        process.kill()

    async def _post_mortem(self, process: RunnerProcess) -> events.Exited:
        failure, plan = self._failure, self._start.plan
        if self._abandoned or isinstance(self._awaited, protocol.Quit):
            return events.Exited(self._key, "crash", process.fate)
        if not process.killed:
            logging.getLogger("pannier.llama").warning("%s", "\n".join(process.log.splitlines()[-6:]))
        device_id = failure and failure.device_id
        device_id = device_id or await asyncio.to_thread(self._around.placer.culprit, process.log, plan)
        if failure and failure.out_of_memory:
            device_id = device_id or next(iter(plan.placement.device_ids), plan.host_share.id)
        if self._stalled or self._timed_out:
            fate, waited_s = "made no progress and was killed", self._around.settings.load_timeout_s
            reason = f"loading '{self._name}' made no progress for {waited_s:g} s; raise OLLAMA_LOAD_TIMEOUT"
            return events.Exited(self._key, "stall", fate, reason if self._timed_out else "", device_id)
        if failure:
            reason = "" if failure.out_of_memory else failure.reason
            return events.Exited(self._key, "crash", f"failed ({failure.reason})", reason, device_id)
        return events.Exited(self._key, "crash", process.fate, device_id=device_id)
