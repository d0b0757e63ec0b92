"""Takes a runner from phase to phase."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pannier.errors import RunnerError
from pannier.fleet.policy import admission, claims, effects, events
from pannier.fleet.policy.effects import Effect
from pannier.fleet.policy.state import Growth, Model, Phase, Runner, Standing, State


def advance(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    """Do what a runner's requests, the line for memory and the clock now ask of it."""
    if runner.phase in (Phase.RESERVED, Phase.LOADING):
        yield from _while_loading(state, model, runner)
    elif runner.is_ready:
        yield from _drain_or_not(state, model, runner)
        yield from admission.admit(state, model, runner)
        if state.now >= stops_at(state, model, runner):
            runner.phase = Phase.STOPPING
            yield effects.Stop(model.key)


def allocate(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    """Let a runner take what is reserved for it. The ledger must cover that."""
    if runner.phase is Phase.RESERVED:
        runner.phase = Phase.LOADING
        yield effects.Start(model.key, runner.plan, runner.options, model.backoff)
    elif runner.is_ready and runner.growth is Growth.RESERVED:
        runner.growth = Growth.RESIZING
        yield effects.Resize(model.key, runner.plan)


def _while_loading(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    if any(ticket.suits(runner.options) for ticket in model.tickets.values()):
        return
    if runner.phase is Phase.RESERVED:
        _remove(state, model)
    else:
        runner.phase = Phase.STOPPING
        yield effects.Stop(model.key)


def _drain_or_not(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    evicted = model.key in claims.victims(state) and not model.pinned
    unsuited = not all(ticket.suits(runner.options) for ticket in model.having(Standing.WAITING))
    if not (evicted or unsuited):
        runner.phase = Phase.SERVING
    elif runner.phase is Phase.SERVING:
        runner.phase, runner.draining_since = Phase.DRAINING, state.now
        if evicted and (claim := claims.first(state)):
            when = "once its requests have finished" if model.having(Standing.ADMITTED) else "which is idle"
            yield effects.Log(f"Evicting {model.name}, {when}, to make room for {state.models[claim.key].name}.")


def stops_at(state: State, model: Model, runner: Runner) -> float:
    """Turns double while a request spends them on prefill, so it ends even if its KV cache cannot be saved."""
    if runner.phase is Phase.SERVING:
        return math.inf if model.tickets else model.expires_at(state.now)
    admitted, claim = model.having(Standing.ADMITTED), state.claims.get(model.key)
    if not admitted or (len(admitted) == 1 and claim and claim.deferred and claim is not claims.first(state)):
        return state.now  # a lone request that waits for memory behind another model has nothing to finish
    return runner.draining_since + state.limits.turn_s * 2.0 ** max(ticket.preemptions for ticket in admitted)


def ready(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    if runner.phase is Phase.STOPPING:
        return
    state.ledger.settle(model.key)
    state.look_again()
    runner.growth = Growth.NONE
    if runner.phase is Phase.LOADING:
        runner.phase, model.options, model.backoff = Phase.SERVING, runner.options, model.backoff.for_next_load()
        yield from admission.admit(state, model, runner)  # before anything can drain it, so that no load is in vain


def exited(state: State, model: Model, runner: Runner, event: events.Exited) -> Iterator[Effect]:
    _remove(state, model)
    admitted = model.having(Standing.ADMITTED)
    for ticket in admitted:
        ticket.standing = Standing.PARKED
    working = [ticket for ticket in admitted if ticket.id in event.working]
    for ticket in working:
        admission.resumed(state, ticket)
    if runner.phase is Phase.STOPPING:
        for ticket in working:
            ticket.preemptions += 1
        yield effects.Log(f"Unloaded {model.name}.")
        return
    yield _learn(state, model, runner, event)
    for ticket in admitted:
        ticket.interrupted = True
    if runner.phase is Phase.LOADING:
        if (event.reason and not (event.device_id or runner.plan.draft)) or model.backoff.is_exhausted:
            reason = event.reason or f"loading '{model.name}' failed: its runner {event.fate}; see the server's log"
            yield from admission.fail_load(state, model, runner.options, RunnerError(reason))
    elif not event.device_id:
        for ticket in working:
            ticket.crashes += 1
            ticket.crashes_alone += len(working) == 1
            if ticket.is_guilty:
                reason = (
                    f"the model's runner {event.fate} {ticket.crashes} times on this request, also when it "
                    "ran alone; change the request, and see the server's log for the cause"
                )
                yield admission.fail(state, ticket, RunnerError(reason))


def _learn(state: State, model: Model, runner: Runner, event: events.Exited) -> Effect:
    loading, device_id = runner.phase is Phase.LOADING, event.device_id
    if device_id:
        in_a_step = not loading and runner.growth is not Growth.RESIZING
        model.backoff = model.backoff.after(runner.plan, device_id, in_a_step=in_a_step)
    if runner.plan.draft and (loading or any(ticket.crashes for ticket in model.tickets.values())):
        model.backoff = replace(model.backoff, draft=False)  # it may be the cause, and nothing depends on it
    if event.cause == "stall":
        model.backoff = model.backoff.after_stall(unexplained_load=loading and not device_id)
    if loading:
        model.backoff = model.backoff.after_failed_load(explained=bool(device_id))
    state.recoveries["device" if device_id else "stall" if event.cause == "stall" else "crash"] += 1
    blame = f", which is charged to {device_id}" if device_id else ""
    return effects.Log(f"The runner of {model.name} {event.fate}{blame}; open requests: {len(model.tickets)}.", True)


def _remove(state: State, model: Model) -> None:
    model.runner = None
    state.ledger.release(model.key)
    state.look_again()
