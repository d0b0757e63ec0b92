"""One node: a fleet of its own, run on the front's orders."""

import asyncio
import dataclasses
import logging
import pickle
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import suppress

from pannier.cluster import messages
from pannier.cluster.blobs import BlobCache
from pannier.cluster.link import Outbox, Questions
from pannier.cluster.relay import Relay
from pannier.engine.ipc.protocol import Refused
from pannier.fleet.fleet import Fleet
from pannier.fleet.tasks import Tasks, explained, log
from pannier.model_settings import model_key
from pannier.planner.plan import Device
from pannier.settings import Settings
from pannier.store.manifest import parse_manifest
from pannier.store.store import Store

_PROBE_S = 5.0


class LocalNode(logging.Handler):
    """As a handler of the fleet's log, it passes the events on to the front."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(logging.INFO)
        self._settings, self._store = settings, Store(settings.models_dir, settings.cache_dir)
        self._fleet, self._blobs = Fleet(settings, self._store), BlobCache(self._store, self._read_blob)
        self._own_model_settings = dict(settings.model_settings)  # they win over the front's
        self._tasks, self._pieces = Tasks(), Questions[bytes | Refused]()
        self._loop = asyncio.get_running_loop()
        self._epoch = -1
        self._outbox: Outbox[messages.Report] | None = None  # while a front listens
        self._leases: dict[int, asyncio.Task[None]] = {}
        self._relays: dict[int, Relay] = {}
        self._devices: list[Device] = []
        self._draining = self._closed = False
        self._status_due = 0.0

    async def start(self) -> None:
        log.setLevel(logging.INFO)
        log.addHandler(self)
        await asyncio.to_thread(self._store.tidy)
        await self._fleet.start()
        self._background(self._probe_devices())

    async def drain(self) -> None:
        """Let open requests finish while the front sends new ones elsewhere. Any that take too long move there too."""
        self._draining = True
        await asyncio.sleep(2 * messages.HEARTBEAT_S)  # for the front to hear of it
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout_s):
                while self._leases:
                    await asyncio.wait(self._leases.values())
        await self.stop()

    async def stop(self) -> None:
        self._closed = True
        self._end_epoch()
        log.removeHandler(self)
        await self._tasks.close()
        await self._fleet.close()

    async def reports(self, epoch: int) -> AsyncGenerator[bytes]:
        if epoch <= self._epoch or self._closed:  # a call that waited while this node was frozen
            return
        self._end_epoch()
        self._epoch, self._status_due = epoch, 0.0
        outbox = self._outbox = Outbox[messages.Report]()
        try:
            while self._outbox is outbox:
                batch = await outbox.take(self._status_due - time.monotonic())
                if time.monotonic() >= self._status_due:
                    self._status_due = time.monotonic() + messages.HEARTBEAT_S
                    batch.insert(0, self._status())
                yield pickle.dumps(batch)
        finally:
            if self._outbox is outbox:
                self._end_epoch()

    async def send(self, epoch: int, batch: bytes) -> None:
        if epoch == self._epoch and self._outbox:
            for order in pickle.loads(batch):
                self._obey(order)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == log.name:
            self._loop.call_soon_threadsafe(self._report, messages.Logged(record.levelno, self.format(record)))

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Open(lease):
                task = self._leases[lease] = asyncio.create_task(self._hold(order))
                task.add_done_callback(lambda _: self._leases.pop(lease))
            case messages.Command(lease, command) if relay := self._relays.get(lease):
                relay.take(command)
            case messages.Close(lease) if lease in self._leases:
                self._leases[lease].cancel()
            case messages.Unload():
                self._background(self._unload(order))
            case messages.BlobPiece(id_, data):
                self._pieces.answer(id_, data)
            case messages.KeepBlobs(digests):
                self._background(asyncio.to_thread(self._blobs.keep_only, digests))

    async def _hold(self, order: messages.Open) -> None:
        """Use the model until this task is cancelled."""
        try:
            with self._blobs.needing(manifest := parse_manifest(order.model.manifest)):
                model = order.model.stored_in(await self._blobs.with_all_of(manifest))
                key = model_key(model.name)
                self._settings.model_settings[key] = self._own_model_settings.get(key, order.settings)
                async with self._fleet.open(model, order.options, order.keep_alive_s, order.client) as session:
                    relay = self._relays[order.lease] = Relay(order.lease, session, self._report)
                    try:
                        self._report_with_status(messages.Opened(order.lease, session.facts, session.context_tokens))
                        await asyncio.Future()
                    finally:
                        del self._relays[order.lease]
                        await relay.close()
        except Exception as error:
            self._report(messages.NotOpened(order.lease, Refused.of(order.lease, explained(error))))

    async def _unload(self, order: messages.Unload) -> None:
        await self._fleet.unload(order.model.stored_in(self._store.blobs))
        self._report_with_status(messages.Unloaded(order.id))

    async def _read_blob(self, digest: str, offset: int, size: int) -> bytes:
        piece = await self._pieces.ask(lambda id_: self._report(messages.ReadBlob(id_, digest, offset, size)))
        if isinstance(piece, Refused):
            raise piece.exception()
        return piece

    async def _probe_devices(self) -> None:
        while True:
            self._devices = (await self._fleet.nodes(wait=True))[0].devices
            await asyncio.sleep(_PROBE_S)

    def _status(self) -> messages.Status:
        fleet, loaded = self._fleet, {}
        for each in fleet.loaded():
            facts = {field.name: getattr(each, field.name) for field in dataclasses.fields(each)}
            loaded[facts.pop("model").weights_key] = facts
        stages = {lease: fleet.stage(relay.session.id) for lease, relay in self._relays.items()}
        counts = fleet.queued, fleet.snapshot_bytes, fleet.recoveries, fleet.interrupted
        return messages.Status(self._draining, loaded, stages, self._devices, *counts)

    def _report(self, report: messages.Report) -> None:
        if self._outbox:
            self._outbox.put(report)

    def _report_with_status(self, report: messages.Report) -> None:
        """So that `ps` is right as soon as a load or an unload has been answered."""
        self._status_due = 0.0
        self._report(report)

    def _end_epoch(self) -> None:
        """The front has taken this node for lost, or is gone, so its requests have moved on."""
        self._outbox = None
        self._blobs.cancel()
        for task in self._leases.values():
            task.cancel()

    def _background(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.start(work, lambda error: log.warning("%s", error))
