"""Which requests may wait, and which go to a runner."""

from collections.abc import Iterator

from pannier.errors import BusyError, PannierError
from pannier.fleet.policy import effects, events
from pannier.fleet.policy.backoff import Backoff
from pannier.fleet.policy.effects import Effect
from pannier.fleet.policy.state import Model, Phase, Runner, Standing, State, Ticket
from pannier.planner.plan import LoadOptions


def arrived(state: State, event: events.Arrived) -> Iterator[Effect]:
    model, limits = state.models.get(event.key), state.limits
    if (model is None or len(model.tickets) >= model.slots) and _is_full_for(state, event.client):
        reason = f"{state.queued} requests are waiting already; send fewer at once, or raise OLLAMA_MAX_QUEUE"
        yield effects.Fail(event.request_id, BusyError(f"server busy, please try again. {reason}"))
        return
    if model is None:
        model = state.models[event.key] = Model(event.key, event.name, limits.defaults, limits.keep_alive_s, state.now)
        yield effects.OpenFiles(event.key)
    elif not model.tickets and not (model.runner and model.runner.is_ready):  # unloaded, but not quite gone yet
        model.options, model.keep_alive_s, model.backoff = limits.defaults, limits.keep_alive_s, Backoff()
        model.pinned_as.clear()
    if event.pinned != (event.name in model.pinned_as):
        model.pinned_as ^= {event.name}
        state.look_again()
    model.name, model.unloading = event.name, False
    model.keep_alive_s = model.keep_alive_s if event.keep_alive_s is None else event.keep_alive_s
    ticket = Ticket(event.request_id, event.key, event.client, event.options)
    state.tickets[ticket.id] = model.tickets[ticket.id] = ticket


def _is_full_for(state: State, client: str) -> bool:
    """A full queue still takes a client with fewer requests than the average, up to twice its limit."""
    queued, limit = state.queued, state.limits.max_queue
    if queued < limit:
        return False
    clients = [ticket.client for ticket in state.tickets.values()]
    return queued >= 2 * limit or clients.count(client) * len({client, *clients}) >= len(clients)


def resumed(state: State, ticket: Ticket) -> None:
    if ticket.standing is Standing.PARKED:
        tickets = state.models[ticket.key].tickets
        ticket.standing, tickets[ticket.id] = Standing.WAITING, tickets.pop(ticket.id)


def progressed(state: State, ticket: Ticket) -> None:
    ticket.crashes = ticket.crashes_alone = 0
    if state.now - ticket.admitted_at < state.limits.turn_s / 4:
        ticket.preemptions = 0


def left(state: State, ticket: Ticket, *, failed: bool) -> Iterator[Effect]:
    """An interrupted request whose client left before the next runner had it has neither gone on nor failed."""
    if ticket.interrupted and not failed and ticket.standing is Standing.ADMITTED:
        state.interrupted["resumed"] += 1
        yield effects.Log(f"An interrupted request to {state.models[ticket.key].name} went on with a new runner.")
    _remove(state, ticket, failed=failed)


def _remove(state: State, ticket: Ticket, *, failed: bool) -> None:
    model = state.models[ticket.key]
    state.interrupted["failed"] += failed and ticket.interrupted
    del state.tickets[ticket.id], model.tickets[ticket.id]
    model.used_at = state.now
    if not model.tickets:
        model.min_tokens = 0
        state.look_again()


def fail(state: State, ticket: Ticket, error: PannierError) -> Effect:
    _remove(state, ticket, failed=True)
    return effects.Fail(ticket.id, error)


def fail_load(state: State, model: Model, options: LoadOptions, error: PannierError) -> Iterator[Effect]:
    """End the requests that cannot do without these options. The others get a load without them."""
    model.options, model.backoff = state.limits.defaults, model.backoff.for_next_load()
    for ticket in model.having(Standing.WAITING):
        if ticket.applied_to(model.options) == options:
            yield fail(state, ticket, error)


def admit(state: State, model: Model, runner: Runner) -> Iterator[Effect]:
    """All that wait and that the runner suits. But a suspect of crashes goes first, and none beside it until it has
    made progress, so that the next crash shows who causes them."""
    waiting = [ticket for ticket in model.having(Standing.WAITING) if ticket.suits(runner.options)]
    if not waiting or runner.phase is not Phase.SERVING:
        return
    if any(ticket.is_suspect for ticket in model.having(Standing.ADMITTED)):
        return
    likeliest = max(waiting, key=lambda ticket: ticket.crashes)
    for ticket in [likeliest] if likeliest.is_suspect else waiting:
        ticket.standing, ticket.admitted_at = Standing.ADMITTED, state.now
        yield effects.Admit(ticket.id, model.key, runner.context_tokens)
