"""What the fleet tells of its models and requests."""

from dataclasses import dataclass
from typing import Literal

from pannier.engine.ipc import protocol
from pannier.fleet.channels import RunnerConnection
from pannier.fleet.policy.state import Phase, Standing, State
from pannier.planner.plan import Plan
from pannier.planner.reasons import on_draft
from pannier.store.model import StoredModel
from pannier.units import format_size

type Stage = Literal["waiting", "loading", "recovering", "preparing", "queued", "prefill", "decode", "embedding"]


@dataclass(frozen=True, slots=True)
class Loaded:
    model: StoredModel
    plan: Plan
    context_tokens: int
    expires_at: float  # seconds since the epoch, or infinity
    requests: int
    pid: int
    allocated: dict[str, int]  # bytes by device id: what llama.cpp reports, and the projector
    held_tokens: int = 0  # of the pool, by the requests that run
    node: str = ""  # in a cluster

    @property
    def kv_cache_usage(self) -> float:
        """From 0 to 1. The pool grows on demand, at least as far as the context."""
        return self.held_tokens / max(self.plan.shape.pool_tokens, self.context_tokens)


def stage(state: State, request_id: int, connection: RunnerConnection | None) -> Stage | None:
    """What a request is doing, or waiting for. None once it is over. `waiting` is for memory, `queued` for a slot."""
    if (ticket := state.tickets.get(request_id)) is None:
        return None
    if ticket.standing is Standing.ADMITTED and connection:
        return _stage_in_runner(request_id, connection)
    if ticket.interrupted:
        return "recovering"
    runner = state.models[ticket.key].runner
    if runner:
        return "loading" if runner.phase is Phase.LOADING else "queued" if runner.phase is Phase.SERVING else "waiting"
    claim = state.claims.get(ticket.key)
    return "waiting" if claim and (claim.room or claim.deferred) else "loading"


def _stage_in_runner(request_id: int, connection: RunnerConnection) -> Stage:
    channel = next((each for each in connection.channels.values() if each.request_id == request_id), None)
    if channel is None or not channel.needs_steps:
        return "preparing"
    if channel.command is protocol.Embed:
        return "embedding"
    if channel.id not in connection.running:
        return "queued"
    return "decode" if channel.tokens else "prefill"


def summary(plan: Plan) -> str:
    shares = ", ".join(
        f"{share.layers} layers ({format_size(share.total)}) on {share.name}" for share in plan.shares if share.total
    )
    return " ".join([f"{shares}, and a pool of {plan.shape.pool_tokens} tokens.", *on_draft(plan), *plan.reasons])
