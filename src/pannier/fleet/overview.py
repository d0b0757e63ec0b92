"""What the page shows of each machine: its devices, and the models that are loaded on them."""

import hashlib
import math
import time

from msgspec import Struct
from msgspec.structs import replace

from pannier.fleet.policy.eviction import available
from pannier.fleet.status import Loaded
from pannier.planner.plan import Device, Plan
from pannier.store.model import StoredModel


class Running(Struct, frozen=True):
    """A loaded model."""

    name: str
    weights: str  # the same for every name that this runner would serve
    context_tokens: int
    requests: int
    expires_in_s: float | None  # None: never
    plan: Plan
    allocated: dict[str, int]  # bytes by device id


class Node(Struct, frozen=True):
    name: str
    devices: list[Device]
    models: list[Running]
    problem: str = ""  # why it takes no requests, as a sentence


def emptied(node: Node) -> list[Device]:
    """Its devices as they would be with no model loaded, since a load may evict the others."""
    plans = [model.plan for model in node.models]
    capacities = {share.id: share.capacity for plan in plans for share in plan.shares}
    # A worker that has served a runner since before it was first read has not told its size.
    sized = [replace(each, total_bytes=each.total_bytes or capacities.get(each.id, 0)) for each in node.devices]
    return available(sized, staying=[], leaving=plans, snapshot_bytes=0)


def weights_label(model: StoredModel) -> str:
    return hashlib.sha256(repr(model.weights_key).encode()).hexdigest()[:16]


def running(loaded: Loaded) -> Running:
    return Running(
        loaded.model.name,
        weights_label(loaded.model),
        loaded.context_tokens,
        loaded.requests,
        None if math.isinf(loaded.expires_at) else loaded.expires_at - time.time(),
        loaded.plan,
        loaded.allocated,
    )
