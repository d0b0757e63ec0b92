"""The fleet's decisions over made-up devices, runners and clients, on a simulated clock.

The world does what effects say, and keeps its own count of what is really taken, which the ledger never sees.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from pannier.errors import DoesNotFitError, NotFoundError, PannierError
from pannier.fleet.policy import effects, events, room
from pannier.fleet.policy.decide import decide
from pannier.fleet.policy.ledger import Ledger
from pannier.fleet.policy.state import Limits, State
from pannier.planner.plan import HOST, MIB, ContextShape, Device, LoadOptions, Placement, Plan, Share, worker_of

CARD, WORKER = "card", "worker:1"
TOKEN_BYTES = MIB // 4
RUNNER_BYTES = 100 * MIB
TRAINED_TOKENS = 16384
STEP_S = 10
PREFILL_TOKENS, DECODE_TOKENS = 100, 80  # in a step
STALL_S = 30


def planner(weights, embeds=False):
    """A model goes whole on the first device that holds it. A batch's buffers take a MiB for each token."""

    def check(device, host, options, pool):
        sizes = {"layers": 1, "weights": weights, "cache": pool * TOKEN_BYTES, "compute": options * MIB}
        own = Share(HOST, HOST, host.free_bytes, reserve=RUNNER_BYTES, **(sizes if device is host else {}))
        shares = (own,) if device is host else (Share(device.id, device.name, device.free_bytes, **sizes), own)
        placement = Placement() if device is host else Placement(((device.id, 1),))
        fits = all(share.total <= share.capacity for share in shares)
        return Plan(fits, pool, ContextShape(pool, 4, options, 4), placement, shares, ("too large",), TRAINED_TOKENS)

    def plan(devices, options, min_tokens):
        pool = max(512, -(-min_tokens // 256) * 256)
        plans = [check(device, devices[-1], options.batch_tokens or 1, pool) for device in devices]
        return next((each for each in plans if each.fits), plans[-1])

    def grown(old, devices, pool):
        free = {device.id: device for device in devices}
        room = [
            share.capacity if worker_of(share.id) else free[share.id].free_bytes + share.total for share in old.shares
        ]
        mine = [replace(free[share.id], free_bytes=size) for share, size in zip(old.shares, room, strict=True)]
        larger = check(mine[0], mine[-1], old.shape.batch_tokens, pool)
        return larger if larger.fits else None

    def largest_context(devices, options):
        return next((pool for pool in (16384, 8192, 4096, 2048, 1024) if plan(devices, options, pool).fits), 512)

    return room.Planner(plan, grown, largest_context, lambda: embeds)


@dataclass(eq=False)
class Request:
    key: str
    prompt: int = 50
    answer: int = 80
    client: str = ""
    options: LoadOptions = field(default_factory=LoadOptions)
    keep_alive_s: float | None = None
    pinned: bool = False
    poison: int | None = None  # it crashes each runner, once that has given it this many tokens
    id: int = 0
    generated: int = 0
    prefilled: int = 0  # over all runners
    snapshot: tuple[str, int] = ("", 0)
    crashes: int = 0  # that it was at work in
    outcome: object = None  # "done", "cancelled" or an error
    ended_at: float = 0

    @property
    def length(self):
        return self.prompt + self.generated


@dataclass(eq=False)
class Process:
    key: str
    plan: Plan  # as it was told
    options: LoadOptions
    taken: Counter = field(default_factory=Counter)  # by device, really
    copy: int = 0
    loan: int = 0  # that it may be using
    work: dict = field(default_factory=dict)  # tokens in the KV cache, by request
    gained: Counter = field(default_factory=Counter)
    asked: tuple = (0, 0)
    ready: bool = False
    busy: bool = False  # stalled, resizing or stopping
    stepping: bool = False


class World:
    def __init__(self, sizes, models, seed=0, snapshot_bytes=1 << 40, max_queue=512, max_loaded=None):
        self.rng, self.now, self.sizes = random.Random(seed), 0.0, sizes
        self.state = State(Limits(LoadOptions(), 300, max_queue, max_loaded, 120), Ledger(snapshot_bytes))
        self.planners = {key: planner(*model) for key, model in models.items()}
        self.foreign = Counter()  # what other programs hold
        self.squeezed, self.faults = False, 0
        self.requests, self.processes, self.snapshots = [], {}, {}
        self.files, self.deleted = set(), set()
        self.loads, self.log = [], []
        self._agenda, self._order, self._timer = [], itertools.count(), None

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    @property
    def next_time(self):
        return self._agenda[0][0]

    def run(self, until=1e6):
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)

    def ask(self, time, key, **fields):
        self.requests.append(request := Request(key, id=len(self.requests), **fields))
        arrival = events.Arrived(
            request.id, key, key, request.client, request.options, request.keep_alive_s, request.pinned
        )
        self.at(time, self.tell, arrival)
        return request

    def end(self, request, outcome):
        if request.outcome is None:
            request.outcome, request.ended_at = outcome, self.now
            for process in self.processes.values():
                process.work.pop(request, None)
            self.tell(events.Left(request.id))

    def crash(self, key, cause="crash", device_id=None):
        if process := self.processes.pop(key, None):
            for request in process.work:
                request.crashes += 1
            working = {request.id for request in process.work}
            self.tell(events.Exited(key, cause, "died", device_id=device_id, working=working))

    def kill(self, key):
        self.faults += key in self.processes
        self.crash(key)

    def stall(self, key):
        if process := self.processes.get(key):
            self.faults += 1
            process.busy = True
            self._later(process, STALL_S, self.crash, key, "stall")

    def squeeze(self, device_id, share):
        """Another program takes this share of what is free, in place of what it had."""
        self.squeezed, self.foreign[device_id] = True, 0
        self.foreign[device_id] = int(share * max(0, self._free(device_id)))

    def tell(self, event):
        for effect in decide(self.state, event, self.now):
            self._carry_out(effect)
        self._check_promises()

    def _check_promises(self):
        promised = Counter({HOST: sum(self.snapshots.values())})
        for process in self.processes.values():
            promised.update({share.id: share.total for share in process.plan.shares})
            promised[HOST] += process.copy + process.loan
        for device_id, size in self.sizes.items():
            assert promised[device_id] <= size - (0 if self.squeezed else self.foreign[device_id]), "promised twice"
        assert sum(WORKER in each.plan.placement.device_ids for each in self.processes.values()) <= 1

    def _carry_out(self, effect):
        match effect:
            case effects.Admit(request_id, key):
                self._admit(self.requests[request_id], self.processes[key])
            case effects.Fail(request_id, error):
                self.at(self.now, self.end, self.requests[request_id], error)
            case effects.OpenFiles(key):
                self.files.add(key)
                error = NotFoundError(key) if key in self.deleted else None
                self.at(self._soon(), self.tell, events.FilesOpened(key, error))
            case effects.CloseFiles(key):
                assert key not in self.processes
                self.files.remove(key)
            case effects.Search(question):
                self.at(self._soon(), self._search, question)
            case effects.Start(key, plan, options):
                assert key in self.files and key not in self.processes
                process = self.processes[key] = Process(key, plan, options)
                self.loads.append(key)
                self._later(process, self.rng.uniform(0, 9), self._allocate, process, plan)
            case effects.ToRunner(key):
                self._command(self.processes[key], effect)
            case effects.DropSnapshots(snapshot_ids):
                for snapshot_id in snapshot_ids:
                    del self.snapshots[snapshot_id]
            case effects.WakeAt(time):
                timer = self._timer = object()
                self.at(time, lambda: self._timer is timer and self.tell(events.Tick()))
            case effects.Log(text):
                self.log.append(text)

    def _command(self, process, effect):
        match effect:
            case effects.Stop():
                process.busy = True
                self._later(process, self.rng.uniform(0, 3), self._quit, process)
            case effects.Resize(_, plan):
                process.copy = sum(share.cache for share in process.plan.shares)
                process.plan, process.busy, process.asked = plan, True, (0, 0)
                self._later(process, self.rng.uniform(0, 3), self._allocate, process, plan)
            case effects.RefuseLonger(_, tokens, reason):
                process.asked = (0, 0)
                for request in [request for request in process.work if request.length >= tokens]:
                    del process.work[request]
                    self.at(self.now, self.end, request, DoesNotFitError(reason))
            case effects.Lend(_, loan) if loan < process.loan:
                self._later(process, self.rng.uniform(0, 3), self._repay, process, loan)
            case effects.Lend(_, loan):
                process.loan = loan

    def _soon(self):
        return self.now + self.rng.uniform(0, 2)

    def _later(self, process, seconds, action, *arguments):
        self.at(self.now + seconds, lambda: self.processes.get(process.key) is process and action(*arguments))

    def _free(self, device_id):
        held = sum(self.snapshots.values()) if device_id == HOST else 0
        held += sum(process.taken[device_id] for process in self.processes.values())
        return self.sizes[device_id] - self.foreign[device_id] - held

    def _probe(self, device_id, leased=()):
        kind = {HOST: "host", WORKER: "worker"}.get(device_id, "gpu")
        free = 0 if kind == "worker" and device_id in leased else max(0, self._free(device_id))
        return Device(device_id, device_id, free, self.sizes[device_id], kind)

    def _search(self, question):
        assert question.key in self.files
        leased = {device_id for tenant in question.tenants for device_id in tenant.plan.placement.device_ids}
        try:
            outcome = room.find(
                question, [self._probe(each, leased) for each in self.sizes], self.planners[question.key]
            )
        except PannierError as error:
            outcome = error
        self.at(self._soon(), self.tell, events.Searched(outcome))

    def _allocate(self, process, plan):
        process.taken = Counter({share.id: share.total for share in plan.shares})
        if short := [
            device_id for device_id in process.taken if self._free(device_id) < process.copy * (device_id == HOST)
        ]:
            assert self.squeezed, "an allocation failed with no other program to blame"
            self.crash(process.key, device_id=short[0])
        else:
            self._later(process, self.rng.uniform(0, 2), self._report_ready, process)

    def _report_ready(self, process):
        process.ready, process.busy, process.copy = True, process.busy and not process.copy, 0
        self.tell(events.Ready(process.key))

    def _repay(self, process, loan):
        process.loan = loan
        self.tell(events.Repaid(process.key))

    def _admit(self, request, process):
        assert process.ready and request not in process.work
        assert request.options.batch_tokens in (None, process.options.batch_tokens)
        if request.outcome is None:
            snapshot_id, tokens = request.snapshot
            process.work[request] = tokens if snapshot_id in self.snapshots else 0
            if not process.stepping:
                process.stepping = True
                self._later(process, STEP_S, self._step, process)

    def _step(self, process):
        pool = process.plan.shape.pool_tokens
        for request in list(process.work):
            if request in process.work and not process.busy and request.length <= pool:
                if request.poison is not None:
                    request.generated += request.poison
                    return self.crash(process.key)
                self._advance(process, request)
        too_long = [request.length for request in process.work if request.length > pool]
        wanted = sum(request.length for request in process.work)
        need = (wanted if wanted > pool else 0, min(too_long, default=0))
        if not process.busy and (need[0] or process.asked[0]):
            process.asked = need
            self.tell(events.PoolShort(process.key, *need))
        process.stepping = bool(process.work)
        return process.stepping and self._later(process, STEP_S, self._step, process)

    def _advance(self, process, request):
        if uncomputed := min(PREFILL_TOKENS, request.length - process.work[request]):
            process.work[request] += uncomputed
            request.prefilled += uncomputed
        if process.work[request] == request.length:
            request.generated += DECODE_TOKENS
            process.work[request] = min(request.length, process.plan.shape.pool_tokens)
            if request.generated >= request.answer:
                self.end(request, "done")
            elif not process.gained[request]:
                process.gained[request] = DECODE_TOKENS
                self.tell(events.Progressed(request.id))

    def _quit(self, process):
        for request, tokens in list(process.work.items()):
            if 0 < tokens * TOKEN_BYTES <= process.loan:
                self.snapshots.pop(old := request.snapshot[0], None)
                self.tell(events.SnapshotsDiscarded([old]))
                request.snapshot = str(next(self._order)), tokens
                size = self.snapshots[request.snapshot[0]] = tokens * TOKEN_BYTES
                self.tell(events.SnapshotSaved(process.key, request.snapshot[0], size, self._probe(HOST)))
        del self.processes[process.key]
        self.tell(events.Exited(process.key, "crash", "exited", working={request.id for request in process.work}))
