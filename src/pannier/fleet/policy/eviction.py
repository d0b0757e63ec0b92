"""Which loaded models make way for another, and what the devices would look like without them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from pannier.planner.plan import HOST, Device, Plan


def fewest[T](candidates: Sequence[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """Take candidates in their order until they are enough, then put back each that was not needed after all."""
    count = next((count for count in range(len(candidates)) if enough(list(candidates[:count]))), len(candidates))
    chosen = list(candidates[:count])
    for candidate in reversed(chosen[:-1]):
        if enough(others := [other for other in chosen if other is not candidate]):
            chosen = others
    return chosen


def as_good(plan: Plan, ideal: Plan) -> bool:
    """Whether a plan keeps as much off the host, and as much detail, as the one that an empty machine would get."""
    placed, best = plan.placement, ideal.placement
    return (
        plan.fits
        and sum(count for _, count in placed.layers) >= sum(count for _, count in best.layers)
        and placed.host_experts <= best.host_experts
        and placed.image_max_tokens >= best.image_max_tokens
        and (placed.projector_device != HOST or best.projector_device == HOST)
    )


def available(
    devices: Sequence[Device], staying: Sequence[Plan], leaving: Sequence[Plan], snapshot_bytes: int
) -> list[Device]:
    """The devices as a new load would find them, once some models have left. Snapshots give way to any model."""
    on_host = {HOST, *(device.id for device in devices if device.shares_host)}

    def held(plans: Sequence[Plan], ids: set[str]) -> int:
        return sum(share.total for plan in plans for share in plan.shares if share.id in ids)

    def free(device: Device) -> int:
        if device.id == HOST:
            measured = device.free_bytes + snapshot_bytes + held(leaving, on_host)
            return min(measured, device.total_bytes - held(staying, on_host))
        if device.kind == "worker" and held(leaving, {device.id}):
            return device.total_bytes  # a worker serves one runner, so all of it comes back
        if device.problem:
            return 0
        return min(device.free_bytes + held(leaving, {device.id}), device.total_bytes - held(staying, {device.id}))

    return [replace(device, free_bytes=max(0, free(device))) for device in devices]


def without_drafts(devices: Sequence[Device], plans: Iterable[Plan]) -> list[Device]:
    """The devices once these plans have given up their drafts."""
    freed = _by_device(devices, ((share.id, share.draft) for plan in plans for share in plan.shares))
    return [replace(device, free_bytes=device.free_bytes + freed[device.id]) for device in devices]


def overdrawn(devices: Sequence[Device], plan: Plan) -> set[str]:
    taken = _by_device(devices, ((share.id, share.total) for share in plan.shares))
    return {device.id for device in devices if taken[device.id] > device.free_bytes}


def _by_device(devices: Sequence[Device], sizes: Iterable[tuple[str, int]]) -> Counter[str]:
    """What is on a device that shares the host's memory is on the host too."""
    totals = Counter[str]()
    for device_id, size in sizes:
        totals[device_id] += size
    totals[HOST] += sum(totals[device.id] for device in devices if device.shares_host)
    return totals


def after(devices: Sequence[Device], plan: Plan) -> list[Device]:
    """The devices once this plan has been loaded too."""
    taken = _by_device(devices, ((share.id, share.total) for share in plan.shares))
    for device in devices:
        if device.kind == "worker" and device.id in taken:
            taken[device.id] = device.free_bytes
    return [replace(device, free_bytes=max(0, device.free_bytes - taken.get(device.id, 0))) for device in devices]
