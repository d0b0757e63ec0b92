"""A model's place in the fleet, which lasts while runners come and go."""

import asyncio
import time
from dataclasses import dataclass, field

from pannier.engine.ipc.work import Facts
from pannier.fleet.backoff import Backoff
from pannier.fleet.process import RunnerProcess
from pannier.planner.plan import Files, LoadOptions, Plan
from pannier.store.model import StoredModel


@dataclass(eq=False, slots=True)
class Runner:
    """One load of a model."""

    process: RunnerProcess
    files: Files
    plan: Plan
    context_tokens: int
    threads: int  # when it has the host to itself
    sharing: int = 1  # between how many runners those are divided now
    facts: Facts | None = None  # once it is ready
    allocated: dict[str, int] = field(default_factory=dict)
    sessions: set[object] = field(default_factory=set)
    draining: bool = False  # it admits nothing new, and ends with its last session
    resizing: bool = False
    autopsy: "asyncio.Task[None]" = field(init=False)  # done once it has ended and any lesson is learnt

    @property
    def alive(self) -> bool:
        return not self.process.ended.done()


@dataclass(eq=False, slots=True)
class Resident:
    model: StoredModel
    options: LoadOptions
    keep_alive_s: float
    pinned: bool
    patience_s: float
    runner: Runner | None = None
    loading: "asyncio.Task[Runner] | None" = None
    sessions: set[object] = field(default_factory=set)
    waiting: set[object] = field(default_factory=set)  # the sessions that the load in hand will admit
    min_tokens: int = 0
    backoff: Backoff = field(default_factory=Backoff)
    trial: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by a request that is suspected of a crash
    used_at: float = field(default_factory=time.time)
    expiry: asyncio.TimerHandle | None = None

    @property
    def live_runner(self) -> Runner | None:
        return self.runner if self.runner and self.runner.alive else None
