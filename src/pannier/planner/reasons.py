"""Why a plan is as it is, and what would change it, in sentences for the operator."""

from collections.abc import Iterator

from pannier.planner import choice
from pannier.planner.fitting import Fitter
from pannier.planner.plan import HOST, LoadOptions, Plan
from pannier.units import format_size


def explain(plan: Plan, fitter: Fitter, options: LoadOptions) -> tuple[str, ...]:
    main = _on_host(plan, fitter, options) if plan.fits else [_shortfall(plan, fitter)]
    problems = (f"{device.name} is not used: {device.problem}." for device in fitter.devices if device.problem)
    return (*main, *_detail(plan, fitter), *problems, *_cache(plan, fitter, options))


def on_draft(plan: Plan) -> Iterator[str]:
    if plan.draft:
        yield f"Drafts come from {plan.draft.name}, which takes {format_size(sum(s.draft for s in plan.shares))}."


def _shortfall(plan: Plan, fitter: Fitter) -> str:
    needed = sum(share.total for share in plan.shares)
    free = ", ".join(f"{format_size(device.free_bytes)} on {device.name}" for device in fitter.devices)
    missing = format_size(-min(fitter.spare(plan.shares).values()))
    return (
        f"The model needs {format_size(needed)} for {plan.shape.pool_tokens:,} tokens, and there is {free}. "
        f"Free {missing} more, or use a smaller model, quantisation or context."
    )


def _on_host(plan: Plan, fitter: Fitter, options: LoadOptions) -> Iterator[str]:
    host, traits = plan.host_share, fitter.costs.traits
    devices = choice.ranked(choice.allowed(fitter.devices, options))
    if not devices:
        yield f"Everything is on the CPU because {_no_device(fitter, options)}."
        return
    limited = options.gpu_layers == traits.layer_count - host.layers
    if host.layers and limited:
        yield f"{host.layers} of {traits.layer_count} layers are on the CPU because num_gpu is {options.gpu_layers}."
    if plan.placement.host_experts or (host.layers and not limited):
        survey = fitter.costs.survey(plan.shape)
        needed = len(devices) * survey.compute + sum(each.weights + each.experts + each.cache for each in survey.layers)
        room = sum(map(choice.room, devices))
        more = f"about {format_size(needed - room)} more" if needed > room else "one larger device"
        yield (
            f"{_left_behind(plan, traits.layer_count)} on the CPU because the layers need {format_size(needed)} at "
            f"{plan.shape.pool_tokens:,} tokens and the devices have {format_size(room)} beyond their reserve; "
            f"{more} would hold them, and a smaller quantisation or cache type needs less."
        )
    if host.projector:
        yield (
            f"The projector is on the CPU, where it is slow, because no device has its "
            f"{format_size(host.projector)} left beside the layers; that much more on one device would move it."
        )


def _detail(plan: Plan, fitter: Fitter) -> Iterator[str]:
    projector, limit = fitter.costs.traits.projector, plan.placement.image_max_tokens
    if plan.fits and projector and limit < projector.image_max_tokens:
        yield (
            f"Images lose detail: they get at most {limit:,} tokens of the model's {projector.image_max_tokens:,}, "
            "because the memory for larger ones is not free; free some, or use a smaller quantisation or context."
        )


def _no_device(fitter: Fitter, options: LoadOptions) -> str:
    if all(device.id == HOST for device in fitter.devices):
        return "there is no GPU or worker to use; `pannier doctor` says whether this build misses one"
    if options.gpu_layers == 0:
        return "num_gpu is 0"
    if not choice.allowed(fitter.devices, options):
        return "the model's settings allow no other device"
    return "no device has memory free beyond its reserve; free some and load the model again"


def _left_behind(plan: Plan, layer_count: int) -> str:
    layers, experts = plan.host_share.layers, plan.placement.host_experts
    if not layers:
        return f"The experts of the first {experts} layers are"
    return f"{layers} of {layer_count} layers{', and the experts of the rest,' if experts > layers else ''} are"


def _cache(plan: Plan, fitter: Fitter, options: LoadOptions) -> Iterator[str]:
    if options.cache_type not in (None, plan.shape.cache_type) and not fitter.costs.traits.pooling:
        why = "needs flash attention" if options.flash_attention is False else "does not suit this model's heads"
        yield f"The cache is {plan.shape.cache_type} because {options.cache_type} {why}."
