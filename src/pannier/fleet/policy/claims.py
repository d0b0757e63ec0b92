"""The line for memory. The first model in it may evict others. Those behind it pass if they take nothing from it."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from pannier.errors import PannierError
from pannier.fleet.policy import admission, effects, events
from pannier.fleet.policy.effects import Effect
from pannier.fleet.policy.room import Question, Room, SqueezedError, Tenant
from pannier.fleet.policy.state import Claim, Growth, Key, Model, Phase, Runner, Standing, State
from pannier.planner.drafts import without_draft

SQUEEZE_WAIT_S = 20.0  # how long a request waits for other programs to give memory back
_LOOK_EVERY_S = 1.0


def pool_short(state: State, model: Model, runner: Runner, event: events.PoolShort) -> None:
    if not runner.is_ready or runner.growth is not Growth.NONE:
        return  # it asks again, if it has to
    old = state.claims.get(model.key)
    if old and event.wanted_tokens and old.required_tokens == event.required_tokens:
        old.wanted_tokens = event.wanted_tokens
        return
    model.min_tokens = event.required_tokens
    _withdraw(state, model.key)
    if event.wanted_tokens:
        state.claims[model.key] = Claim(model.key, state.now, event.wanted_tokens, event.required_tokens)


def update(state: State, model: Model) -> None:
    """Put a model in the line when it needs a load, and take it out when it no longer needs what it came for."""
    claim, runner = state.claims.get(model.key), model.runner
    if claim and claim.wanted_tokens:
        if not (runner and runner.is_ready and model.having(Standing.ADMITTED)):
            _withdraw(state, model.key)
    elif all(ticket.standing is Standing.PARKED for ticket in model.tickets.values()):
        _withdraw(state, model.key)
    elif claim is None and runner is None and model.has_files:
        state.claims[model.key] = Claim(model.key, state.now)


def _withdraw(state: State, key: Key) -> None:
    if state.claims.pop(key, None):
        state.look_again()


def first(state: State) -> Claim | None:
    """The claim that may evict."""
    return next((claim for claim in state.claims.values() if not claim.is_optional), None)


def victims(state: State) -> tuple[Key, ...]:
    claim = first(state)
    return claim.room.victims if claim and claim.room else ()


def search(state: State) -> Iterator[Effect]:
    """A probe cannot tell how much of a reservation is allocated, so a load waits until all are. A pool that grows
    cannot wait for a long load, and counts all of that as still to come."""
    if state.search or not state.claims or any(runner.growth is not Growth.NONE for _, runner in state.runners):
        return
    head, may_load = first(state), state.ledger.is_settled
    due = [
        claim
        for claim in state.claims.values()
        if claim.due <= state.now and (claim.wanted_tokens or (may_load and not state.models[claim.key].runner))
    ]
    if due:  # the first in line must have said what it needs, before another can know what is left
        claim = min(due, key=lambda claim: (claim.room is not None or claim is not head, claim.due))
        claim.due = math.inf
        state.search = claim, _question(state, claim, head)
        yield effects.Search(state.search[1])


def _question(state: State, claim: Claim, head: Claim | None) -> Question:
    model, pending = state.models[claim.key], Counter[str]()
    for account in state.ledger.accounts.values():
        pending.update(account.pending)
    options = model.runner.options if model.runner else model.having(Standing.WAITING)[0].applied_to(model.options)
    return Question(
        model.key,
        model.name,
        options,
        model.backoff,
        _tenants(state),
        pending,
        state.ledger.snapshot_bytes,
        state.ledger.version,
        state.limits.max_loaded,
        claim.required_tokens if claim.wanted_tokens else model.min_tokens,
        claim.wanted_tokens,
        may_evict=claim is head,
        earmarked=_earmark(head) if claim is not head else None,
    )


def _earmark(head: Claim | None) -> Room | None:
    """A model that is placed again gives its own memory back too."""
    return replace(head.room, victims=(*head.room.victims, head.key)) if head and head.room else None


def _tenants(state: State) -> tuple[Tenant, ...]:
    """Those that are going anyway, then idle before busy, then the least recently used."""
    leaving = victims(state)

    def rank(pair: tuple[Model, Runner]) -> tuple[bool, bool, bool, float]:
        model, runner = pair
        busy = bool(model.having(Standing.ADMITTED))
        return runner.phase is not Phase.STOPPING, busy, model.key not in leaving, model.used_at

    return tuple(
        Tenant(
            model.key,
            runner.plan,
            pinned=model.pinned and runner.is_ready,
            busy=runner.is_ready and bool(model.tickets),
            ready=runner.is_ready,
        )
        for model, runner in sorted(state.runners, key=rank)
    )


def searched(state: State, outcome: Room | PannierError | None) -> Iterator[Effect]:
    assert state.search
    (claim, question), state.search = state.search, None
    if state.claims.get(claim.key) is not claim or question.ledger_version != state.ledger.version:
        return  # memory that moved during the probe may have been counted twice; the claim is due again
    model = state.models[claim.key]
    in_vain = model.runner and claim.required_tokens >= model.runner.denied_tokens and not question.pending
    if in_vain and not (isinstance(outcome, PannierError) or (outcome and outcome.in_place)):
        outcome = SqueezedError("the model was placed for that many, and got no more")
    if isinstance(outcome, Room) and outcome.drafts:
        yield from _take_drafts(state, outcome.drafts)  # the claim is due again once they are gone
        return
    if isinstance(outcome, Room) and not outcome.victims:
        yield from _grant(state, claim, model, question, outcome)
        return
    if claim.wanted_tokens:
        yield effects.KeepPool(model.key)
    if claim.is_optional:
        del state.claims[model.key]
    elif isinstance(outcome, PannierError):
        yield from _refuse(state, claim, model, question, outcome)
    else:
        claim.room, claim.deferred = outcome or claim.room, outcome is None


def _take_drafts(state: State, keys: Collection[Key]) -> Iterator[Effect]:
    for model, runner in state.runners:
        if model.key in keys and runner.is_ready and (draft := runner.plan.draft):
            runner.plan, runner.growth = without_draft(runner.plan), Growth.RESIZING
            state.ledger.shrink(model.key, runner.plan)
            yield effects.Log(f"{model.name} gives up its draft ({draft.name}), whose memory is needed.")
            yield effects.Resize(model.key, runner.plan)
    state.look_again()


def _grant(state: State, claim: Claim, model: Model, question: Question, room: Room) -> Iterator[Effect]:
    runner = model.runner
    if runner and not room.in_place:
        yield from _place_again(state, claim, model, runner, room)
        return
    _withdraw(state, model.key)
    if runner:
        dropped = ", in place of its draft" if runner.plan.draft and not room.plan.draft else ""
        yield effects.Log(f"Growing the pool of {model.name} to {room.plan.shape.pool_tokens} tokens{dropped}.")
        runner.plan, runner.growth = room.plan, Growth.RESERVED
    else:
        denied_tokens = question.min_tokens if room.plan.shape.pool_tokens < question.min_tokens else math.inf
        model.runner = Runner(room.plan, question.options, room.context_tokens, denied_tokens)
    state.ledger.reserve(model.key, room.plan, room.on_host, room.host_bytes)


def _place_again(state: State, claim: Claim, model: Model, runner: Runner, room: Room) -> Iterator[Effect]:
    """The claim becomes one for a load, and keeps its place in the line."""
    model.min_tokens = claim.required_tokens
    claim.wanted_tokens, claim.required_tokens, claim.room = 0, 0, room
    runner.phase = Phase.STOPPING
    yield effects.Log(f"Placing {model.name} again, for a pool of {room.plan.shape.pool_tokens} tokens.")
    yield effects.Stop(model.key)


def _refuse(state: State, claim: Claim, model: Model, question: Question, error: PannierError) -> Iterator[Effect]:
    claim.room = None
    if isinstance(error, SqueezedError) and state.now < claim.since + SQUEEZE_WAIT_S:
        claim.due = state.now + _LOOK_EVERY_S
    elif claim.wanted_tokens:
        yield from _turn_away(state, claim, model, str(error))
    else:
        _withdraw(state, model.key)
        yield from admission.fail_load(state, model, question.options, error)


def _turn_away(state: State, claim: Claim, model: Model, why: str) -> Iterator[Effect]:
    assert model.runner
    _withdraw(state, model.key)
    model.min_tokens, model.runner.denied_tokens = 0, math.inf
    reason = (
        f"the prompt and the answer so far have {claim.required_tokens} tokens, but there is memory for "
        f"{model.runner.plan.shape.pool_tokens} now; free some, or lower num_ctx ({why})"
    )
    yield effects.Log(f"A request of {model.name} was ended: {reason}", alarming=True)
    yield effects.RefuseLonger(model.key, claim.required_tokens, reason)
