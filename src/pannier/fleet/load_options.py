"""What the settings ask of a load."""

from msgspec.structs import replace

from pannier.model_settings import ModelSettings
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings


def configured_options(settings: Settings) -> LoadOptions:
    """Those for every model."""
    return LoadOptions(
        slots=settings.num_parallel,
        cache_type=settings.kv_cache_type,
        flash_attention=settings.flash_attention,
        spread=settings.sched_spread,
        draft=settings.speculation,
    )


def with_model_settings(options: LoadOptions, chosen: ModelSettings) -> LoadOptions:
    return replace(
        options,
        devices=chosen.devices,
        slots=chosen.parallel or options.slots,
        cache_type=chosen.cache_type or options.cache_type,
    )
