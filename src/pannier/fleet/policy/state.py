"""All that the fleet knows. Only `decide` changes it."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import asdict, replace

from pannier.fleet.policy.backoff import Backoff
from pannier.fleet.policy.ledger import Ledger
from pannier.fleet.policy.room import Question, Room
from pannier.planner.plan import LoadOptions, Plan

Key = Hashable  # stands for a model's weights: models that differ only in name, template or parameters share a runner

_OPEN = asdict(LoadOptions())


@dataclass(frozen=True, slots=True)
class Limits:
    """The settings that decisions depend on."""

    defaults: LoadOptions
    keep_alive_s: float
    max_queue: int
    max_loaded: int | None
    turn_s: float  # how long a busy model may stay once it has been asked to leave


class Standing(Enum):
    """Where a request is."""

    WAITING = auto()  # for a runner
    ADMITTED = auto()  # to its model's runner
    PARKED = auto()  # its runner is gone, and it has not asked for the next one yet


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in the fleet."""

    id: int
    key: Key
    client: str
    options: LoadOptions  # what it and its model's name ask for; the rest is open
    standing: Standing = Standing.WAITING
    admitted_at: float = 0.0
    crashes: int = 0  # since it last made progress
    crashes_alone: int = 0
    interrupted: bool = False  # a runner has failed under it
    preemptions: int = 0  # since it last took up its answer again with little delay

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= 2

    @property
    def is_guilty(self) -> bool:
        return self.crashes >= 4 and self.crashes_alone >= 2

    def applied_to(self, options: LoadOptions) -> LoadOptions:
        """What a request leaves open stays as it is, so only one that names another value causes a reload."""
        return replace(options, **{name: value for name, value in asdict(self.options).items() if value != _OPEN[name]})

    def suits(self, options: LoadOptions) -> bool:
        return self.applied_to(options) == options


class Phase(Enum):
    """A runner goes through these in order, but for a drain that is called off."""

    RESERVED = auto()  # its memory is set aside, and other runners have yet to repay loans out of it
    LOADING = auto()
    SERVING = auto()
    DRAINING = auto()  # it admits nothing new, and stops with its last request or at the end of its turn
    STOPPING = auto()


class Growth(Enum):
    """How far a runner is in moving to a larger pool."""

    NONE = auto()
    RESERVED = auto()
    RESIZING = auto()


@dataclass(eq=False, slots=True)
class Runner:
    """One load of a model."""

    plan: Plan
    options: LoadOptions
    context_tokens: int
    denied_tokens: float = math.inf  # a pool that it was loaded for and did not get, so another load is no remedy
    phase: Phase = Phase.RESERVED
    growth: Growth = Growth.NONE
    draining_since: float = 0.0
    sharing: int = 1  # between how many runners the host's cores are divided

    @property
    def is_ready(self) -> bool:
        return self.phase in (Phase.SERVING, Phase.DRAINING)


@dataclass(eq=False, slots=True)
class Claim:
    """A model's place in the line for memory: to be loaded or, if it has a runner, for a larger pool."""

    key: Key
    since: float
    wanted_tokens: int = 0
    required_tokens: int = 0
    due: float = -math.inf  # when to look for room again; any change of the fleet brings it forward
    room: Room | None = None  # what it will have once its victims are gone
    deferred: bool = False  # its latest search found that it has to wait its turn

    @property
    def is_optional(self) -> bool:
        """More pool would let more requests run at once, but each can go on without."""
        return bool(self.wanted_tokens) and not self.required_tokens


@dataclass(eq=False, slots=True)
class Model:
    """A model's place in the fleet, which lasts while runners come and go."""

    key: Key
    name: str
    options: LoadOptions  # of its latest load
    keep_alive_s: float
    used_at: float
    has_files: bool = False
    pinned_as: set[str] = field(default_factory=set)  # those of its names whose settings pin it
    unloading: bool = False  # as soon as it is idle
    tickets: dict[int, Ticket] = field(default_factory=dict)  # in the order in which they began to wait
    runner: Runner | None = None
    backoff: Backoff = field(default_factory=Backoff)
    min_tokens: int = 0  # the pool that an open request needs

    def having(self, standing: Standing) -> list[Ticket]:
        return [ticket for ticket in self.tickets.values() if ticket.standing is standing]

    @property
    def pinned(self) -> bool:
        return bool(self.pinned_as)

    @property
    def slots(self) -> int:
        return self.runner.plan.shape.slots if self.runner and self.runner.phase is Phase.SERVING else 0

    def expires_at(self, now: float) -> float:
        if self.unloading or (self.runner and self.runner.phase is Phase.DRAINING):
            return now
        return math.inf if self.pinned else (now if self.tickets else self.used_at) + self.keep_alive_s


@dataclass(eq=False, slots=True)
class State:
    limits: Limits
    ledger: Ledger
    now: float = 0.0
    models: dict[Key, Model] = field(default_factory=dict)
    tickets: dict[int, Ticket] = field(default_factory=dict)
    claims: dict[Key, Claim] = field(default_factory=dict)  # in order of arrival
    search: tuple[Claim, Question] | None = None  # one at a time, so that no two find the same free memory
    wake_at: float = math.inf
    recoveries: Counter[str] = field(default_factory=Counter)  # by cause
    interrupted: Counter[str] = field(default_factory=lambda: Counter(resumed=0, failed=0))  # requests, by outcome

    @property
    def runners(self) -> list[tuple[Model, Runner]]:
        return [(model, model.runner) for model in self.models.values() if model.runner]

    @property
    def queued(self) -> int:
        """The requests that wait for a load or for a slot."""
        return sum(max(0, len(model.tickets) - model.slots) for model in self.models.values())

    def look_again(self) -> None:
        """Memory has come free, or another model would now be the one to evict."""
        for claim in self.claims.values():
            claim.due = min(claim.due, self.now)
