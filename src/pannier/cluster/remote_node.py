"""The front's end of the link to one node: what it last heard, and the leases that it holds there."""

import asyncio
import itertools
import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from pannier.cluster import messages
from pannier.cluster.blobs import read_piece
from pannier.cluster.link import Link, Outbox, Questions
from pannier.cluster.prefixes import PrefixIndex
from pannier.fleet.channel import RunnerLostError
from pannier.fleet.channels import RunnerConnection
from pannier.store.blobs import Blobs
from pannier.store.model import StoredModel

log = logging.getLogger("pannier.fleet.cluster")

SILENCE_S = 6.0  # twelve heartbeats
_RETRY_S = 0.5


class Lease:
    """To a session, its connection is that of a runner. It closes when the node is lost."""

    def __init__(self, node: RemoteNode, lease_id: int, key: Hashable) -> None:
        self.node, self.id, self.key = node, lease_id, key
        self.connection = RunnerConnection(lambda command: node.order(messages.Command(lease_id, command)))
        self._answer: asyncio.Future[messages.Opened | messages.NotOpened | None] = asyncio.Future()

    @property
    def is_opening(self) -> bool:
        return not self._answer.done()

    async def opened(self) -> int:
        """Return the context that the node has room for. Raises its refusal, or RunnerLostError."""
        answer = await self._answer
        if answer is None:
            raise RunnerLostError
        if isinstance(answer, messages.NotOpened):
            raise answer.refusal.exception()
        self.connection.facts = answer.facts
        return answer.context_tokens

    def take(self, report: messages.Opened | messages.NotOpened | messages.Result) -> None:
        if not isinstance(report, messages.Result):
            self._settle(report)
        elif report.result is not None:
            self.connection.deliver(report.channel_id, report.result)
        elif channel := self.connection.channels.get(report.channel_id):
            channel.lose()

    def lose(self) -> None:
        self.connection.close()
        self._settle(None)

    def _settle(self, answer: messages.Opened | messages.NotOpened | None) -> None:
        if self.is_opening:
            self._answer.set_result(answer)


@dataclass(frozen=True, slots=True)
class Totals:
    """Counts for the whole cluster, which do not fall when a node leaves."""

    recoveries: Counter[str] = field(default_factory=Counter)
    interrupted: Counter[str] = field(default_factory=lambda: Counter(resumed=0, failed=0))


class RemoteNode:
    def __init__(self, link: Link, blobs: Blobs, totals: Totals, on_linked: Callable[[RemoteNode], None]) -> None:
        self.name = link.name
        self.state: Literal["starting", "serving", "draining", "drained", "lost"] = "starting"
        self.status = messages.Status()
        self.leases: dict[int, Lease] = {}
        self.prefixes = PrefixIndex()
        self.used_at: dict[Hashable, float] = {}  # for each model that it has had
        self.kept_blobs: frozenset[str] | None = None
        self._link, self._blobs, self._totals, self._on_linked = link, blobs, totals, on_linked
        self._counted = self.status  # the latest that is in the totals
        self._outbox, self._unloads = Outbox[messages.Order](), Questions[None]()
        self._ids = itertools.count()

    @property
    def is_linked(self) -> bool:
        return self.state in ("serving", "draining")

    def order(self, order: messages.Order) -> None:
        if self.is_linked:
            self._outbox.put(order)

    def lease(self, key: Hashable, make: Callable[[int], messages.Open]) -> Lease:
        lease = Lease(self, next(self._ids), key)
        self.leases[lease.id] = lease
        self.order(make(lease.id))
        return lease

    def release(self, lease: Lease) -> None:
        if self.leases.pop(lease.id, None):
            self.order(messages.Close(lease.id))
            if lease.key in self.status.loaded:
                self.used_at[lease.key] = time.monotonic()

    async def unload(self, model: StoredModel) -> None:
        if self.is_linked:
            await self._unloads.ask(lambda id_: self.order(messages.Unload(id_, messages.Model.of(model))))

    async def follow(self) -> None:
        """Keep the link up until this is cancelled. A node that falls silent is lost, and is back once it answers."""
        for epoch in itertools.count():
            reason = "it has left the cluster"
            try:
                await self._listen(epoch)
            except* TimeoutError:
                reason = f"it was silent for {SILENCE_S:g} s"
            except* Exception as errors:
                reason = f"its link failed with {type(errors.exceptions[0]).__name__}"
                log.debug("The link to %s failed.", self.name, exc_info=errors)
            finally:
                self._lose(reason)
            await asyncio.sleep(_RETRY_S)

    async def _listen(self, epoch: int) -> None:
        async with asyncio.TaskGroup() as tasks, aclosing(self._link.reports(epoch)) as batches:
            sender = tasks.create_task(self._send(epoch))
            async with asyncio.timeout(None) as silence:  # the first report comes when a replica has started
                async for batch in batches:
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_S)
                    for report in pickle.loads(batch):
                        self._take(report, tasks)
            sender.cancel()

    async def _send(self, epoch: int) -> None:
        while True:
            batch = pickle.dumps(await self._outbox.take())
            await self._link.send(epoch, batch)

    def _take(self, report: messages.Report, tasks: asyncio.TaskGroup) -> None:
        match report:
            case messages.Result() | messages.Opened() | messages.NotOpened() if report.lease in self.leases:
                self.leases[report.lease].take(report)
            case messages.Status():
                self._take_status(report)
            case messages.Unloaded(id_):
                self._unloads.answer(id_, None)
            case messages.ReadBlob():
                tasks.create_task(self._send_piece(report))
            case messages.Logged(level, text):
                self._log(level, text)

    def _take_status(self, status: messages.Status) -> None:
        before, self.status, self.state = self.state, status, "draining" if status.draining else "serving"
        self._totals.recoveries.update(status.recoveries - self._counted.recoveries)
        self._totals.interrupted.update(status.interrupted - self._counted.interrupted)
        self._counted = status
        if self.state != before:
            self._on_linked(self)
            self._log(logging.INFO, "Draining." if status.draining else "Ready for requests.")

    async def _send_piece(self, wanted: messages.ReadBlob) -> None:
        self.order(await asyncio.to_thread(read_piece, self._blobs, wanted))

    def _lose(self, reason: str) -> None:
        if not self.is_linked:
            return
        if self.state == "draining":
            self.state = "drained"
            self._log(logging.INFO, f"Drained; {len(self.leases)} open request(s) move to other nodes.")
        else:
            self.state = "lost"
            self._totals.recoveries["node"] += 1
            self._log(logging.WARNING, f"Lost, since {reason}; {len(self.leases)} open request(s) move to other nodes.")
        leases, self.leases = self.leases, {}
        self.status, self.prefixes, self.kept_blobs = messages.Status(), PrefixIndex(), None
        self._outbox = Outbox()
        self._unloads.answer_all(None)
        for lease in leases.values():
            lease.lose()

    def _log(self, level: int, text: str) -> None:
        log.log(level, "Node %s: %s", self.name, text)
