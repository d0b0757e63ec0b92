"""What the fleet tells of a loaded model."""

from dataclasses import dataclass

from pannier.planner.plan import Plan
from pannier.store.model import StoredModel


@dataclass(frozen=True, slots=True)
class Loaded:
    model: StoredModel
    plan: Plan
    context_tokens: int
    expires_at: float  # seconds since the epoch, or infinity
    requests: int
    pid: int
    allocated: dict[str, int]  # bytes by device id: what llama.cpp reports, and the projector
