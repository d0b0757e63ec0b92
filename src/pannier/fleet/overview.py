"""What the page shows of each machine: its devices, and the models that are loaded on them."""

import hashlib
import math
import time

from msgspec import Struct

from pannier.fleet.status import Loaded
from pannier.planner.plan import Device, Share
from pannier.store.model import StoredModel


class Running(Struct, frozen=True):
    """A loaded model."""

    name: str
    weights: str  # the same for every name that this runner would serve
    context_tokens: int
    requests: int
    expires_in_s: float | None  # None: never
    shares: tuple[Share, ...]
    allocated: dict[str, int]  # bytes by device id


class Node(Struct, frozen=True):
    name: str
    devices: list[Device]
    models: list[Running]
    problem: str = ""  # why it takes no requests, as a sentence


def weights_label(model: StoredModel) -> str:
    return hashlib.sha256(repr(model.weights_key).encode()).hexdigest()[:16]


def running(loaded: Loaded) -> Running:
    return Running(
        loaded.model.name,
        weights_label(loaded.model),
        loaded.context_tokens,
        loaded.requests,
        None if math.isinf(loaded.expires_at) else loaded.expires_at - time.time(),
        loaded.plan.shares,
        loaded.allocated,
    )
