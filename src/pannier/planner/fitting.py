"""Whether a given placement and shape fit, and how far its pool could grow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from pannier.planner import reserves, shapes
from pannier.planner.costs import Costs, Usage
from pannier.planner.plan import HOST, ContextShape, Device, Placement, Plan, Share

_RANKING_BUFFERS = 4  # once a device ranks the logits, llama.cpp sets aside three more buffers of their size


@dataclass(frozen=True, slots=True)
class Fitter:
    """One model against the devices of one moment, the host last."""

    costs: Costs
    devices: Sequence[Device]

    def check(self, placement: Placement, shape: ContextShape) -> Plan:
        """The plan for exactly this, by a dry run. Its context is only its pool, until `completed`."""
        usage = self.costs.measure(placement, shape)
        used = (*placement.device_ids, HOST)
        shares = tuple(
            self._share(device, placement, shape, usage.get(device.id, Usage()))
            for device in self.devices
            if device.id in used
        )
        fits = min(self.spare(shares).values()) >= 0
        return Plan(
            fits, shape.pool_tokens if fits else 0, shape, placement, shares, (), self.costs.traits.trained_tokens
        )

    def spare(self, shares: Sequence[Share]) -> dict[str, int]:
        """Bytes left on each device; negative where it is overdrawn. Shared memory is taken from the host too."""
        shared = {device.id for device in self.devices if device.shares_host}
        spare = {share.id: share.capacity - share.total for share in shares}
        spare[HOST] -= sum(share.total for share in shares if share.id in shared)
        return spare

    def completed(self, plan: Plan) -> Plan:
        """A plan that fits, with its largest context, and a workspace out of what is left."""
        *others, host = plan.shares
        size = reserves.workspace(host, self.spare(plan.shares)[HOST])
        shares = *others, replace(host, reserve=host.reserve + size)
        return replace(self._with_context(plan), shares=shares, workspace_bytes=size)

    def host_bytes(self, plan: Plan) -> int:
        return plan.host_share.capacity - self.spare(plan.shares)[HOST]

    def with_rollbacks(self, plan: Plan) -> Iterator[Plan]:
        """The plan with each rollback that takes at most a quarter of what it leaves, the longest first."""
        before = self.spare(plan.shares)
        for tokens in shapes.ROLLBACKS if self.costs.traits.can_roll_back else ():
            if plan.shape.batch_tokens > plan.shape.slots * (tokens + 1):
                candidate = self.check(plan.placement, replace(plan.shape, rollback_tokens=tokens))
                after = self.spare(candidate.shares)
                if all(4 * after[device_id] >= 3 * spare for device_id, spare in before.items()):
                    yield candidate

    def grown(self, plan: Plan, pool_tokens: int) -> Plan | None:
        """The same placement with a larger pool and no draft, if that fits."""
        larger = self._resized(plan, shapes.padded(pool_tokens))
        return replace(self.completed(larger), reasons=plan.reasons) if larger.fits else None

    def _with_context(self, plan: Plan) -> Plan:
        """Find the largest pool for a plan that fits, from dry runs at powers of two."""
        traits, pool = self.costs.traits, plan.shape.pool_tokens
        limit = max(shapes.padded(traits.trained_tokens), shapes.first_pool_limit(traits))
        if traits.pooling:
            return plan
        while pool < limit:
            larger = shapes.power_above(pool + 1)
            if not self._resized(plan, larger).fits:
                return replace(plan, context=min(limit, self._largest_between(plan, pool, larger)))
            pool = larger
        return replace(plan, context=max(limit, plan.shape.pool_tokens))

    def _largest_between(self, plan: Plan, fitting: int, too_large: int) -> int:
        # A sliding window's cache levels off, so the cost may rise as steeply at first as it did before.
        smaller = max(shapes.POOL_STEP, shapes.power_above(fitting) // 2)
        spares = {pool: self.spare(self._resized(plan, pool).shares) for pool in (smaller, fitting, too_large)}
        more = too_large - fitting - shapes.POOL_STEP
        for low, high in pairwise(spares):
            for device_id, spare in spares[fitting].items():
                if (cost := spares[low][device_id] - spares[high][device_id]) > 0:
                    more = min(more, spare * (high - low) // cost)
        return fitting + more // shapes.POOL_STEP * shapes.POOL_STEP

    def _resized(self, plan: Plan, pool_tokens: int) -> Plan:
        return self.check(plan.placement, replace(plan.shape, pool_tokens=pool_tokens))

    def _share(self, device: Device, placement: Placement, shape: ContextShape, usage: Usage) -> Share:
        traits, counts = self.costs.traits, dict(placement.layers)
        on_host = device.id == HOST
        projector = traits.projector if placement.projector_device == device.id else None
        scratch = traits.projector.scratch.get(placement.image_max_tokens, 0) if traits.projector else 0
        output_rows = shape.max_outputs * (_RANKING_BUFFERS if placement.layers else 1)
        return Share(
            device.id,
            device.name,
            capacity=device.free_bytes,
            layers=traits.layer_count - sum(counts.values()) if on_host else counts.get(device.id, 0),
            weights=usage.weights,
            cache=usage.cache,
            compute=usage.compute,
            projector=projector.size_at(placement.image_max_tokens) if projector else 0,
            reserve=device.reserve_bytes + (output_rows * traits.output_row_bytes + scratch if on_host else 0),
        )


def beside(costs: Costs, plan: Plan, devices: Sequence[Device]) -> Fitter | None:
    """For a loaded plan, given what is free beside it: as if it gave its memory back. None if a device is gone."""
    known = {device.id: device for device in devices}
    if any(share.id not in known for share in plan.shares):
        return None
    shared = sum(share.total for share in plan.shares if known[share.id].shares_host)
    return Fitter(costs, [_without(known[share.id], share, shared) for share in plan.shares])


def _without(device: Device, share: Share, shared_bytes: int) -> Device:
    """The device as it would be if the share were given back."""
    if device.kind == "worker":  # it serves this runner alone, and cannot be asked meanwhile
        return replace(device, free_bytes=share.capacity)
    free = device.free_bytes + share.total + (shared_bytes if device.id == HOST else 0)
    # Some of the reserve may not have been taken yet, and that part is already counted as free.
    return replace(device, free_bytes=min(free, max(share.capacity, free - share.reserve)))
