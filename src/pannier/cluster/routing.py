"""Which node gets a request, and on how many nodes a model stays. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Literal

ANSWER_TOKENS = 256  # what an answer is taken to cost, in tokens of prefill
SPREAD_REQUESTS = 3  # for each node that has a model, before another loads it too
MOST_LOADS = 4  # of one model at a time, since all may be fetching it from the front
SHRINK_AFTER_S = 300.0


@dataclass(frozen=True, slots=True)
class Candidate:
    """One node, as it stands towards one request."""

    name: str
    requests: int  # open on the node, for any model
    model: Literal["loaded", "loading", "absent"]
    cached_tokens: int = 0  # of the request's prompt
    has_room: bool = True  # for the model's weights, with nothing evicted
    had_model: bool = False  # so it has the files, and may have snapshots


def route(nodes: Sequence[Candidate], prompt_tokens: int = 0) -> Candidate:
    """Ties go to the earliest node, so that light traffic leaves the later ones idle and they can shrink away."""
    if loaded := [node for node in nodes if node.model == "loaded"]:
        # Without this bound, a long prefix that everybody shares would pull them all to the node that saw it first.
        most_requests = 2 * median_low(node.requests for node in loaded) + 4
        eligible = (node for node in loaded if node.requests <= most_requests)
        return min(eligible, key=lambda node: _expected_work(node, prompt_tokens))
    if loading := [node for node in nodes if node.model == "loading"]:
        return min(loading, key=lambda node: node.requests)
    return min(nodes, key=_cost_of_load)


def spread(nodes: Sequence[Candidate]) -> Candidate | None:
    """The node that should load a busy model as well. No request waits for that load."""
    holders = [node for node in nodes if node.model != "absent"]
    requests = sum(node.requests for node in holders)
    if not holders or requests < SPREAD_REQUESTS * len(holders):
        return None
    if sum(node.model == "loading" for node in holders) >= MOST_LOADS:
        return None
    quiet = (node for node in nodes if node.model == "absent" and 2 * node.requests * len(holders) < requests)
    return min((node for node in quiet if node.has_room or not node.requests), key=_cost_of_load, default=None)


def surplus(idle_s: Mapping[str, float]) -> list[str]:
    """Given how long a model has been idle on each node, the nodes that should unload it. One always keeps it."""
    _, *others = sorted(idle_s, key=idle_s.__getitem__)
    return [name for name in others if idle_s[name] >= SHRINK_AFTER_S]


def _expected_work(node: Candidate, prompt_tokens: int) -> int:
    """What is left to compute, slowed by all that share the node."""
    return (prompt_tokens - node.cached_tokens + ANSWER_TOKENS) * (node.requests + 1)


def _cost_of_load(node: Candidate) -> tuple[bool, int, bool]:
    return not node.has_room, node.requests, not node.had_model
