"""What the fleet tells of a loaded model."""

from dataclasses import dataclass

from pannier.planner.plan import Plan
from pannier.store.model import StoredModel
from pannier.units import format_size


@dataclass(frozen=True, slots=True)
class Loaded:
    model: StoredModel
    plan: Plan
    context_tokens: int
    expires_at: float  # seconds since the epoch, or infinity
    requests: int
    pid: int
    allocated: dict[str, int]  # bytes by device id: what llama.cpp reports, and the projector


def summary(plan: Plan) -> str:
    shares = ", ".join(
        f"{share.layers} layers ({format_size(share.total)}) on {share.name}" for share in plan.shares if share.total
    )
    return " ".join([f"{shares}, and a pool of {plan.shape.pool_tokens} tokens.", *plan.reasons])
