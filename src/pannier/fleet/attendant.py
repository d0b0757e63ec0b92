"""Answers what a runner asks of the server: to keep and fetch its snapshots, and a larger pool."""

import asyncio
import logging
from collections.abc import Coroutine

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Output
from pannier.errors import DoesNotFitError, PannierError
from pannier.fleet.resident import Resident, Runner
from pannier.fleet.room import RoomFinder
from pannier.fleet.snapshots import Snapshots

log = logging.getLogger("pannier.fleet")


class Attendant:
    def __init__(self, resident: Resident, runner: Runner, kind: str, snapshots: Snapshots, finder: RoomFinder) -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._resident = resident
        self._runner = runner
        self._process = runner.process
        self._kind = kind
        self._snapshots = snapshots
        self._finder = finder
        self._arriving = protocol.Assembly()
        self._tasks: set[asyncio.Task[None]] = set()
        self._starved: protocol.PoolShort | None = None
        self._process.listener = self._receive

    def deliver(self, snapshot_id: str) -> None:
        self._spawn(self._deliver(snapshot_id))

    def _receive(self, report: protocol.Report) -> None:
        match report:
            case protocol.Ready(facts, allocated):
                self._runner.facts, self._runner.allocated = facts, allocated
                self._runner.resizing = self._process.owes_report = False
                if not self.ready.done():
                    self.ready.set_result(None)
            case protocol.Piece():
                self._arriving.add(report)
            case protocol.Saved(snapshot, replaces):
                self._snapshots.discard(self._kind, replaces)
                if dropped := self._snapshots.put(self._kind, snapshot, self._arriving.take()):
                    self._process.send(protocol.Forget(dropped))
            case protocol.Forget(snapshot_ids):
                self._snapshots.discard(self._kind, snapshot_ids)
            case protocol.Wanted(snapshot_id):
                self.deliver(snapshot_id)
            case protocol.PoolShort() if not self._runner.resizing:
                relieving, self._starved = self._starved, report
                if not relieving:
                    self._spawn(self._relieve())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _deliver(self, snapshot_id: str) -> None:
        for piece in protocol.pieces([await self._snapshots.get(self._kind, snapshot_id)]):
            await self._process.send_when_writable(piece)
            self._process.restart_watch()
        self._process.send(protocol.Delivered(snapshot_id))

    async def _relieve(self) -> None:
        self._process.excused = True
        try:
            while (need := self._starved) and not await self._grow(need) and self._starved is not need:
                pass
        except PannierError as error:
            self._turn_away(need.required_tokens if need else 0, error)
        finally:
            self._starved, self._process.excused = None, False

    async def _grow(self, need: protocol.PoolShort) -> bool:
        """Enlarge the pool in place or, if a request cannot go on otherwise, have the model placed again."""
        resident, runner = self._resident, self._runner
        plan = await self._finder.grown(resident, runner, need.wanted_tokens, self._snapshots.size)
        if plan and plan.shape.pool_tokens >= need.required_tokens:
            runner.plan, runner.resizing = plan, True
            self._snapshots.shrink()
            self._process.expect_report()
            self._process.send(protocol.Resize(plan.shape, plan.workspace_bytes))
            log.info("Growing the pool of %s to %d tokens.", resident.model.name, plan.shape.pool_tokens)
            return True
        if need.required_tokens <= runner.plan.shape.pool_tokens:
            self._process.send(protocol.Full())
            return False
        resident.min_tokens = await self._reachable(need.required_tokens)
        log.info("Placing %s again, for a pool of %d tokens.", resident.model.name, resident.min_tokens)
        runner.draining = True
        self._process.quit(resident.patience_s)
        return True

    async def _reachable(self, required_tokens: int) -> int:
        """A pool that some placement holds, with room to spare so that this is not done again a moment later."""
        room = await self._finder.find(self._resident, self._runner.files, required_tokens, self._snapshots.size)
        return max(required_tokens, min(required_tokens * 3 // 2, room.context_tokens))

    def _turn_away(self, required_tokens: int, error: PannierError) -> None:
        """End the requests for which no pool can be had."""
        pool_tokens = self._runner.plan.shape.pool_tokens
        for channel in list(self._process.channels.values()):
            if channel.cells >= max(required_tokens, pool_tokens + 1):
                reason = f"the prompt has {channel.cells} tokens but there is memory for {pool_tokens} now: {error}"
                log.warning("A request of %s was ended: %s", self._resident.model.name, reason)
                refusal = protocol.Refused.of(channel.id, DoesNotFitError(reason))
                channel.put(Output([], "length") if channel.answering else refusal)
                self._process.close(channel)
