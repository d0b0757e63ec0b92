"""The fleet's one decision. An event changes what is known, and then all that follows from that is brought in line."""

import math
from collections.abc import Iterator

from pannier.fleet.policy import admission, claims, effects, events, lifecycle
from pannier.fleet.policy.effects import Effect
from pannier.fleet.policy.state import Key, Model, Runner, Standing, State


def decide(state: State, event: events.Event, now: float) -> list[Effect]:
    state.now = now
    return [*_apply(state, event), *_reconcile(state)]


def _apply(state: State, event: events.Event) -> Iterator[Effect]:
    match event:
        case events.Arrived():
            yield from admission.arrived(state, event)
        case events.Left(request_id, failed) if ticket := state.tickets.get(request_id):
            yield from admission.left(state, ticket, failed=failed)
        case events.Resumed(request_id) if ticket := state.tickets.get(request_id):
            admission.resumed(state, ticket)
        case events.Progressed(request_id) if ticket := state.tickets.get(request_id):
            admission.progressed(state, ticket)
        case events.UnloadAsked(key) if key in state.models:
            state.models[key].unloading = True
        case events.FilesOpened(key, error):
            model = state.models[key]
            model.has_files = True
            if error:
                yield from [admission.fail(state, ticket, error) for ticket in list(model.tickets.values())]
        case events.Searched(outcome):
            yield from claims.searched(state, outcome)
        case events.Ready(key):
            yield from lifecycle.ready(state, *_runner(state, key))
        case events.Exited(key):
            yield from lifecycle.exited(state, *_runner(state, key), event)
        case events.PoolShort(key):
            claims.pool_short(state, *_runner(state, key), event)
        case events.Repaid(key):
            state.ledger.repaid(key)
        case events.SnapshotSaved(key, snapshot_id, size, host):
            state.ledger.add_snapshot(snapshot_id, size, key)
            if state.ledger.is_settled and not state.search:
                state.ledger.observe(host)
        case events.SnapshotUsed(snapshot_id):
            state.ledger.use_snapshot(snapshot_id)
        case events.SnapshotsDiscarded(snapshot_ids):
            for snapshot_id in snapshot_ids:
                state.ledger.remove_snapshot(snapshot_id)
        case events.Tick():
            state.wake_at = math.inf


def _runner(state: State, key: Key) -> tuple[Model, Runner]:
    model = state.models[key]
    assert model.runner
    return model, model.runner


def _reconcile(state: State) -> Iterator[Effect]:
    _update_claims(state)
    for model, runner in state.runners:
        yield from lifecycle.advance(state, model, runner)
    _update_claims(state)  # of runners that have just stopped
    yield from _balance(state)
    yield from claims.search(state)
    yield from _share_cores(state)
    yield from _forget_unused(state)
    if (wake_at := _next_deadline(state)) < state.wake_at:
        state.wake_at = wake_at
        yield effects.WakeAt(wake_at)


def _update_claims(state: State) -> None:
    for model in state.models.values():
        claims.update(state, model)


def _balance(state: State) -> Iterator[Effect]:
    """Snapshots and loans give way to what is reserved, and only then is that allocated."""
    ledger = state.ledger
    loans = ledger.lend([model.key for model, runner in state.runners if runner.is_ready])
    if ledger.has_too_many_snapshots:
        interrupted = {ticket.key for ticket in state.tickets.values() if ticket.preemptions}
        yield effects.DropSnapshots(ledger.trim_snapshots(interrupted))
    yield from (effects.Lend(key, loan_bytes) for key, loan_bytes in loans)
    if ledger.is_covered:
        for model, runner in state.runners:
            yield from lifecycle.allocate(state, model, runner)


def _share_cores(state: State) -> Iterator[Effect]:
    """Threads wait for each other at every operation, so two models that each took all cores would crawl."""
    busy = [
        (model, runner)
        for model, runner in state.runners
        if runner.is_ready and runner.plan.host_share.layers and model.having(Standing.ADMITTED)
    ]
    for model, runner in busy:
        if runner.sharing != len(busy):
            runner.sharing = len(busy)
            yield effects.ShareCores(model.key, len(busy))


def _forget_unused(state: State) -> Iterator[Effect]:
    searched = state.search[0].key if state.search else None
    for model in list(state.models.values()):
        if model.has_files and not (model.tickets or model.runner or model.key == searched):
            del state.models[model.key]
            yield effects.CloseFiles(model.key)


def _next_deadline(state: State) -> float:
    times = [lifecycle.stops_at(state, model, runner) for model, runner in state.runners if runner.is_ready]
    times += [claim.due for claim in state.claims.values() if claim.due > state.now]
    return min(times, default=math.inf)
