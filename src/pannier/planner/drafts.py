"""A draft's part of a plan. It gets only what the finished plan leaves, so it never costs a layer or any context."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pannier.errors import DoesNotFitError, RunnerError
from pannier.planner import fitting
from pannier.planner.costs import Costs
from pannier.planner.fitting import Fitter
from pannier.planner.plan import HOST, ContextShape, Device, Draft, DraftKind, DraftSource, Placement, Plan, worker_of
from pannier.units import format_size

_POOL_TOKENS = 4096  # a draft reads only the end of a text, so its pool need not grow with the model's
_BATCH_TOKENS = 128
_MOST_SLOTS = 16
_ALL_LAYERS = 999


def with_draft(plan: Plan, source: DraftSource, fitter: Fitter) -> Plan:
    """A plan that fits, with the draft or with the reason why it has none."""
    try:
        verifying = _able_to_verify(plan, fitter)
        shape, reason = _shape(plan.shape, source.kind), "the model is on a worker"
        for placement in _placements(plan, source):
            try:
                return _added(verifying, Draft(source.name, source.kind, placement, shape), fitter)
            except DoesNotFitError as error:
                reason = str(error)
    except (DoesNotFitError, RunnerError) as error:
        reason = str(error)
    return replace(plan, reasons=(*plan.reasons, f"The draft ({source.name}) is not used: {reason}."))


def _able_to_verify(plan: Plan, fitter: Fitter) -> Plan:
    """For a draft's sake, a recurrent model may give more of the host's memory for rollback than it does otherwise."""
    if plan.shape.rollback_tokens or not fitter.costs.traits.recurrent:
        return plan
    for candidate in map(fitter.completed, reversed(list(fitter.with_rollbacks(plan)))):
        if candidate.context >= plan.context:
            return replace(candidate, reasons=plan.reasons)
    raise DoesNotFitError("the model is recurrent, and cannot take a wrong draft back in the memory that is left")


def _added(plan: Plan, draft: Draft, fitter: Fitter) -> Plan:
    sizes = fitter.costs.measure_draft(draft, plan.placement, plan.shape)
    sizes[HOST] = sizes.get(HOST, 0) + draft.shape.max_outputs * fitter.costs.traits.output_row_bytes
    shares = tuple(replace(share, draft=sizes.get(share.id, 0)) for share in plan.shares)
    if min(fitter.spare(shares).values()) < 0:
        size = format_size(sum(sizes.values()))
        raise DoesNotFitError(f"it needs {size}, and takes only memory that the model leaves")
    return replace(plan, shares=shares, draft=draft)


def without_draft(plan: Plan) -> Plan:
    """What a runner holds once it has freed what it can of its draft."""
    if not (plan.draft and plan.draft.detachable):
        return plan
    return replace(plan, shares=tuple(replace(share, draft=0) for share in plan.shares), draft=None)


def grown(costs: Costs, plan: Plan, devices: Sequence[Device], pool_tokens: int) -> Plan | None:
    """A loaded plan with a larger pool, if that fits. It keeps its draft only if there is room for both."""
    if not (fitter := fitting.beside(costs, plan, devices)) or not (larger := fitter.grown(plan, pool_tokens)):
        return None
    if not plan.draft:
        return larger
    try:
        return _added(larger, plan.draft, fitter)
    except DoesNotFitError, RunnerError:
        return larger if plan.draft.detachable else None


def _placements(plan: Plan, source: DraftSource) -> Iterator[Placement]:
    """Whole, on one of the model's devices. On the host it would be slower than a model that is wholly on cards."""
    if source.kind == "own head":
        yield plan.placement
        return
    used = [device_id for device_id, _ in reversed(plan.placement.layers)]
    local = [device_id for device_id in used if not worker_of(device_id)]
    if source.kind == "side head" and local != used:
        return  # it may read the model's KV cache
    yield from (Placement(((device_id, _ALL_LAYERS),)) for device_id in local)
    if plan.host_share.layers or plan.placement.host_experts or local != used:
        yield Placement()


def _shape(target: ContextShape, kind: DraftKind) -> ContextShape:
    """A head may share the model's KV cache, and then needs the same slots and cache type."""
    if kind == "model":
        target = replace(target, slots=max(2, min(target.slots, _MOST_SLOTS)), cache_type="f16")
    batch_tokens = max(_BATCH_TOKENS, target.slots)
    return replace(
        target, pool_tokens=_POOL_TOKENS, batch_tokens=batch_tokens, max_outputs=target.slots, rollback_tokens=0
    )
