"""Dealing a survey's layers out to devices. This is arithmetic only; a dry run has the last word."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pannier.planner.costs import Survey


class Packing(NamedTuple):
    counts: dict[str, int]  # layers by device id; the first device holds the last layers
    used: dict[str, int]  # bytes by device id
    host_experts: int

    @property
    def layer_count(self) -> int:
        return sum(self.counts.values())


def fill(survey: Survey, rooms: Mapping[str, int], limit: int, host_experts: int = 0) -> Packing:
    """Fill each device in turn, from the output layer backwards, with at most `limit` layers in all."""
    sizes = [
        layer.weights + layer.cache + (layer.experts if index >= host_experts else 0)
        for index, layer in enumerate(survey.layers)
    ][len(survey.layers) - limit :]
    counts: dict[str, int] = {}
    used: dict[str, int] = {}
    for device_id, room in rooms.items():
        taken = survey.compute
        while sizes and taken + sizes[-1] <= room:
            taken += sizes.pop()
            counts[device_id], used[device_id] = counts.get(device_id, 0) + 1, taken
    return Packing(counts, used, host_experts)


def whole(survey: Survey, rooms: Mapping[str, int], limit: int, *, even: bool) -> Packing | None:
    """All `limit` layers with their experts, if they fit. Evenly, each device keeps the same fraction of its room."""
    packing = fill(survey, rooms, limit)
    if packing.layer_count < limit:
        return None
    low, high = 0.0, 1.0
    for _ in range(24 if even and len(rooms) > 1 else 0):
        middle = (low + high) / 2
        tighter = fill(survey, _scaled(rooms, survey.compute, middle), limit)
        if tighter.layer_count == limit:
            packing, high = tighter, middle
        else:
            low = middle
    return packing


def most(survey: Survey, rooms: Mapping[str, int], limit: int) -> Packing:
    """As much as fits. A token reads few of a layer's experts, so all of those leave before any whole layer does."""
    for host_experts in _expert_cuts(survey):
        packing = fill(survey, rooms, limit, host_experts)
        if packing.layer_count == limit:
            break
    return packing


def _expert_cuts(survey: Survey) -> Sequence[int]:
    return [0, *(index + 1 for index, layer in enumerate(survey.layers) if layer.experts)]


def _scaled(rooms: Mapping[str, int], compute: int, fraction: float) -> dict[str, int]:
    return {device_id: min(room, compute + int((room - compute) * fraction)) for device_id, room in rooms.items()}
