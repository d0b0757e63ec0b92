"""What is asked of a load: by the settings, and by requests on top of those."""

from msgspec.structs import asdict, replace

from pannier.model_settings import ModelSettings
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings


def configured_options(settings: Settings, chosen: ModelSettings) -> LoadOptions:
    return LoadOptions(
        devices=chosen.devices,
        slots=chosen.parallel or settings.num_parallel,
        cache_type=chosen.cache_type or settings.kv_cache_type,
        flash_attention=settings.flash_attention,
        spread=settings.sched_spread,
    )


def merged(held: LoadOptions, asked: LoadOptions) -> LoadOptions:
    """What a request leaves open stays as it is, so only a request that names another value causes a reload."""
    open_ = asdict(LoadOptions())
    return replace(held, **{name: value for name, value in asdict(asked).items() if value != open_[name]})
