"""Finds room for a model among those that are loaded. It only looks, and takes as long as its planner's dry runs."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pannier.errors import BusyError, DoesNotFitError
from pannier.fleet.policy import eviction
from pannier.fleet.policy.backoff import Backoff
from pannier.fleet.policy.ledger import cache_bytes
from pannier.planner.drafts import without_draft
from pannier.planner.plan import HOST, Device, LoadOptions, Plan

SMALL_MODEL_BYTES = 1 << 30  # such a model runs well enough on the host that no busy one leaves for its sake


@dataclass(frozen=True, slots=True)
class Planner:
    """The questions about one model that need its measurements. The numbers are pools, in tokens."""

    plan: Callable[[Sequence[Device], LoadOptions, int], Plan]
    grown: Callable[[Plan, Sequence[Device], int], Plan | None]
    largest_context: Callable[[Sequence[Device], LoadOptions], int]
    embeds: Callable[[], bool]
    drafted: Callable[[Plan, Sequence[Device], LoadOptions], Plan] = lambda plan, _devices, _options: plan


@dataclass(frozen=True, slots=True)
class Tenant:
    """A runner that holds memory."""

    key: Hashable
    plan: Plan
    pinned: bool
    busy: bool
    ready: bool = True  # for commands


@dataclass(frozen=True, slots=True)
class Room:
    """The plan that a model gets once the victims are gone."""

    plan: Plan
    victims: tuple[Hashable, ...]
    context_tokens: int  # the longest request under any placement
    on_host: frozenset[str]  # the devices whose memory is the host's
    host_bytes: int  # all that the fleet can have of that
    in_place: bool = False  # it is the runner's own plan, with a larger pool
    drafts: tuple[Hashable, ...] = ()  # the runners that must first give up their drafts


@dataclass(frozen=True, slots=True)
class Question:
    """One model's need, and the ledger as it stood."""

    key: Hashable
    name: str
    options: LoadOptions
    backoff: Backoff
    tenants: tuple[Tenant, ...]  # in the order of eviction, its own runner among them
    pending: Mapping[str, int]  # by device: reserved, and perhaps not allocated yet
    snapshot_bytes: int
    ledger_version: int
    max_loaded: int | None
    min_tokens: int = 0
    wanted_tokens: int = 0  # of a pool that grows
    may_evict: bool = True  # if not, it takes only memory that is free and that `earmarked` does not need
    earmarked: Room | None = None  # for a model that is ahead in the line


class SqueezedError(DoesNotFitError):
    """It would fit, if other programs gave back what they hold."""


def find(question: Question, probed: Sequence[Device], planner: Planner, likely_tokens: int = 0) -> Room | None:
    """None, if the model must wait its turn. A load's pool holds `likely_tokens` too, where that costs nothing.

    The drafts of other models count as free memory. Those that are in the way of the result have to go first.
    """
    spared = {
        tenant.key: dataclasses.replace(tenant, plan=without_draft(tenant.plan))
        for tenant in question.tenants
        if tenant.key != question.key and tenant.ready and without_draft(tenant.plan) != tenant.plan
    }
    drafted = {tenant.key: tenant.plan for tenant in question.tenants if tenant.key in spared}
    lean = dataclasses.replace(question, tenants=tuple(spared.get(each.key, each) for each in question.tenants))
    room = _find(lean, _Search(lean, eviction.without_drafts(probed, drafted.values()), planner), likely_tokens)
    return room and _Search(question, probed, planner).among_drafts(room, drafted)


def _find(question: Question, search: _Search, likely_tokens: int) -> Room | None:
    if question.wanted_tokens:
        if (room := search.in_place()) or question.pending or not question.min_tokens:
            return room
        room = search.placed(question.min_tokens)  # out of turn too, to learn whether waiting is of any use
        return room if question.may_evict else None
    try:
        return search.placed(question.min_tokens, likely_tokens)
    except DoesNotFitError:
        if not question.min_tokens:
            raise
        return search.placed(0)  # the one long request will be refused, and the others served


class _Search:
    def __init__(self, question: Question, probed: Sequence[Device], planner: Planner) -> None:
        self._question, self._planner = question, planner
        self._probed = [replace(each, free_bytes=each.free_bytes - question.pending.get(each.id, 0)) for each in probed]
        self._options = question.backoff.applied_to(question.options)
        self._others = [tenant for tenant in question.tenants if tenant.key != question.key]
        self._own = [tenant for tenant in question.tenants if tenant.key == question.key]
        self._plans: dict[tuple[tuple[Device, ...], int], Plan] = {}

    def in_place(self) -> Room | None:
        """The runner's plan with a larger pool, as near what is wanted as the free memory allows."""
        question, plan = self._question, self._own[0].plan
        *devices, host = question.backoff.limit(self._devices([]), held=plan)
        devices.append(replace(host, free_bytes=host.free_bytes - cache_bytes(plan)))
        pool_tokens = 1 << (question.wanted_tokens - 1).bit_length()
        while pool_tokens > plan.shape.pool_tokens and pool_tokens >= question.min_tokens:
            if grown := self._planner.grown(plan, devices, pool_tokens):
                return self._room(grown, [], 0, in_place=True)
            pool_tokens //= 2
        return None

    def placed(self, min_tokens: int, likely_tokens: int = 0) -> Room | None:
        """Its own runner, if it has one, counts as gone. A model that can never fit is refused."""
        evictable = [tenant for tenant in self._others if not tenant.pinned]
        if not self._has_place(evictable, earmark=False):
            raise BusyError(
                f"server busy, please try again. All {self._question.max_loaded} places for models are taken by "
                "pinned ones; unpin one or raise OLLAMA_MAX_LOADED_MODELS"
            )
        emptied = self._without(evictable, earmark=False)
        ideal = self._plan_on(emptied, min_tokens)
        if not ideal.fits:
            raise self._refusal(ideal, min_tokens)
        goal = self._modest_goal(ideal, evictable, min_tokens) or ideal

        def enough(victims: list[Tenant]) -> bool:
            return self._has_place(victims) and eviction.as_good(self._plan(victims, min_tokens), goal)

        if not self._question.may_evict and not enough([]):
            return None
        victims = eviction.fewest(evictable, enough)
        context = ideal.context
        if context < ideal.trained_tokens:
            context = max(context, self._planner.largest_context(emptied, self._options))
        return self._room(self._roomy(victims, min_tokens, likely_tokens), victims, min(context, ideal.trained_tokens))

    def among_drafts(self, room: Room, drafted: Mapping[Hashable, Plan]) -> Room:
        """Room that was found without other models' drafts: with those that must go, or else with its own draft."""
        devices = self._without([tenant for tenant in self._others if tenant.key in room.victims])
        if not (drafted and room.in_place):
            short = eviction.overdrawn(devices, room.plan)
        elif (real := self.in_place()) and real.plan.shape == room.plan.shape:
            return real
        else:
            short = {share.id for share in room.plan.shares}
        short |= room.on_host if short & room.on_host else set()
        in_the_way = tuple(
            key
            for key, plan in drafted.items()
            if key not in room.victims and any(share.draft and share.id in short for share in plan.shares)
        )
        if in_the_way or room.victims or room.in_place:
            return dataclasses.replace(room, drafts=in_the_way)
        return dataclasses.replace(room, plan=self._planner.drafted(room.plan, devices, self._options))

    def _modest_goal(self, ideal: Plan, evictable: list[Tenant], min_tokens: int) -> Plan | None:
        """What a small model settles for. An embedder leaves idle models too: it tends to take turns with them."""
        if sum(share.weights for share in ideal.shares) > SMALL_MODEL_BYTES or not evictable:
            return None
        plan = self._plan([] if self._planner.embeds() else [each for each in evictable if not each.busy], min_tokens)
        return plan if plan.fits else None

    def _roomy(self, victims: list[Tenant], min_tokens: int, likely_tokens: int) -> Plan:
        """With pool to spare, so that a growing answer does not have the model placed again a moment later."""
        plan = self._plan(victims, min_tokens)
        if victims:
            return plan  # the search is made again once they are gone
        if min_tokens:
            likely_tokens = min(min_tokens * 3 // 2, self._planner.largest_context(self._without([]), self._options))
        if likely_tokens > plan.shape.pool_tokens:
            roomy = self._plan(victims, likely_tokens)
            return roomy if (roomy.fits if min_tokens else eviction.as_good(roomy, plan)) else plan
        return plan

    def _refusal(self, nearest: Plan, min_tokens: int) -> DoesNotFitError:
        message = f"model '{self._question.name}' does not fit: {' '.join(nearest.reasons)}"
        whole = [replace(device, free_bytes=device.total_bytes) for device in self._probed]
        pinned = [tenant.plan for tenant in self._others if tenant.pinned]
        devices = self._question.backoff.limit(eviction.available(whole, pinned, [], 0))
        squeezed = self._own and self._plan_on(devices, min_tokens).fits
        return SqueezedError(message) if squeezed else DoesNotFitError(message)

    def _has_place(self, victims: Collection[Tenant], *, earmark: bool = True) -> bool:
        question, staying = self._question, {tenant.key for tenant in self._others if tenant not in victims}
        later = len(staying - set(question.earmarked.victims)) + 1 if question.earmarked and earmark else 0
        return not question.max_loaded or max(len(staying), later) < question.max_loaded

    def _plan(self, victims: list[Tenant], min_tokens: int) -> Plan:
        return self._plan_on(self._without(victims), min_tokens)

    def _plan_on(self, devices: list[Device], min_tokens: int) -> Plan:
        """A search comes to the same devices by several ways, and plans for them once."""
        if (key := (tuple(devices), min_tokens)) not in self._plans:
            self._plans[key] = self._planner.plan(devices, self._options, min_tokens)
        return self._plans[key]

    def _without(self, victims: list[Tenant], *, earmark: bool = True) -> list[Device]:
        return self._question.backoff.limit(self._devices([*victims, *self._own], earmark=earmark))

    def _devices(self, leaving: list[Tenant], *, earmark: bool = True) -> list[Device]:
        """What is free without these, both now and once the model that is ahead has had its way."""
        now = self._available(leaving)
        if not (earmark and (room := self._question.earmarked)):
            return now
        victims = [tenant for tenant in self._question.tenants if tenant.key in room.victims or tenant in leaving]
        later = eviction.after(self._available(victims), room.plan)
        return [min(pair, key=lambda device: device.free_bytes) for pair in zip(now, later, strict=True)]

    def _available(self, leaving: list[Tenant]) -> list[Device]:
        staying = [tenant.plan for tenant in self._question.tenants if tenant not in leaving]
        return eviction.available(self._probed, staying, [each.plan for each in leaving], self._question.snapshot_bytes)

    def _room(self, plan: Plan, victims: list[Tenant], context_tokens: int, *, in_place: bool = False) -> Room:
        on_host = frozenset({HOST, *(device.id for device in self._probed if device.shares_host)})
        host_bytes = self._available(list(self._question.tenants))[-1].free_bytes
        return Room(plan, tuple(tenant.key for tenant in victims), context_tokens, on_host, host_bytes, in_place)
