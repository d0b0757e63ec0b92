"""Making the plan that `pannier plan` asks for, and drawing it."""

import json
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from pannier.cli.display.terminal import printable, table
from pannier.cli.model_names import is_path, suggestion
from pannier.devices import host
from pannier.errors import NotFoundError, PannierError
from pannier.fleet.load_options import configured_options, with_model_settings
from pannier.fleet.placing import Placer
from pannier.planner.plan import Device, Files, LoadOptions, Plan, Share, describe
from pannier.planner.reasons import on_draft
from pannier.settings import Settings
from pannier.store import drafts, layouts
from pannier.store.header import HeaderError, read_header
from pannier.store.store import Store
from pannier.units import format_size

_BAR_WIDTH = 60
_PARTS = {"weights": "W", "cache": "K", "compute": "C", "projector": "P", "draft": "D", "reserve": "R"}


class Overrides(NamedTuple):
    """What the flags put in place of the real thing."""

    projector: str | None
    num_ctx: int | None
    cards: list[int] | None
    ram: int | None
    probed: str | None = None  # a list of devices, as JSON


def show(model: str, overrides: Overrides, *, as_json: bool) -> None:
    settings = Settings.from_env()
    with _model(model, settings) as (files, options):
        plan, longest = make(Placer(settings), files, options, overrides, settings, with_longest=not as_json)
    if as_json:
        print(json.dumps(describe(plan if plan.fits else replace(plan, context=longest))))
    else:
        print(draw(plan, longest))


def make(
    placer: Placer,
    files: Files,
    options: LoadOptions,
    overrides: Overrides,
    settings: Settings,
    *,
    with_longest: bool = True,
) -> tuple[Plan, int]:
    """The plan, and the longest context under any placement. That is slow to find, so a plan that fits may skip it."""
    if overrides.projector:
        files = replace(files, projector=_gguf(Path(overrides.projector)), identity="")
    if overrides.probed:
        devices = msgspec.json.decode(overrides.probed, type=list[Device])
    elif overrides.cards is None:
        devices = placer.probe()
    else:
        devices, options = [*_imagined(overrides.cards), host.probe(settings.ram_bytes)], replace(options, devices=None)
    if overrides.ram is not None:
        devices[-1] = replace(devices[-1], free_bytes=overrides.ram, total_bytes=overrides.ram)
    plan = placer.plan(files, devices, replace(options, pool_tokens=overrides.num_ctx), 0)
    plan = placer.drafted(files, plan, devices, options)
    longest = min(plan.context, plan.trained_tokens)
    if longest < plan.trained_tokens and (with_longest or not plan.fits):
        longest = max(longest, placer.largest_context(files, devices, options))
    return plan, longest


def options_for(name: str, settings: Settings) -> LoadOptions:
    return with_model_settings(configured_options(settings), settings.for_model(name))


def _imagined(sizes: list[int]) -> list[Device]:
    return [Device(f"GPU{index}", f"GPU{index}", size, size, "imagined") for index, size in enumerate(sizes)]


@contextmanager
def _model(name: str, settings: Settings) -> Iterator[tuple[Files, LoadOptions]]:
    """The files of a GGUF, a stored model, or one that is not downloaded, of which only the header is fetched."""
    options = options_for(name, settings)
    if is_path(name) or Path(name).is_file() or (name.lower().endswith(".gguf") and ":" not in Path(name).name):
        yield Files(_gguf(Path(name))), options
        return
    store = Store(settings.models_dir, settings.cache_dir)
    try:
        stored = store.get(name)
    except NotFoundError:
        from pannier.store.remote.stand_in import stand_in  # with the HTTP client, slow to import

        with tempfile.TemporaryDirectory() as folder:
            try:
                files = stand_in(name, settings, Path(folder))
            except PannierError as error:
                raise PannierError(f"{error}{suggestion(name, (str(each.name) for each in store.models()))}") from None
            yield files, options
    else:
        asked = {key: value for key, value in stored.parameters.items() if isinstance(value, int) and value >= 0}
        options = replace(
            options,
            gpu_layers=asked.get("num_gpu"),
            main_gpu=asked.get("main_gpu"),
            batch_tokens=asked.get("num_batch"),
        )
        runnable = partial(layouts.runnable, cache_dir=settings.cache_dir)
        yield drafts.attached(stored, store.models, runnable), options


def _gguf(path: Path) -> str:
    if not path.is_file():
        raise PannierError(f"there is no file {path}")
    try:
        read_header(path)
    except HeaderError as error:
        raise PannierError(f"{path}: {error}") from None
    return str(path.absolute())


def draw(plan: Plan, longest_tokens: int) -> str:
    """A bar and a row of figures per device, then the context and the reasons."""
    bars = table([(share.name, f"[{_bar(share)}]", _usage(share)) for share in plan.shares])
    heading = ("", "layers", *(f"{part} {letter}" for part, letter in _PARTS.items()), "free .")
    figures = table([heading, *map(_figures, plan.shares)])
    sentences = (*_summary(plan, longest_tokens), *on_draft(plan), *plan.reasons)
    return "\n\n".join([bars, figures, "\n".join(textwrap.fill(printable(each), 120) for each in sentences)])


def _bar(share: Share) -> str:
    scale = _BAR_WIDTH / max(share.capacity, share.total, 1)
    bar = ""
    for letter, end in zip(_PARTS.values(), accumulate(getattr(share, part) for part in _PARTS), strict=True):
        bar = bar.ljust(round(end * scale), letter)
    return bar.ljust(_BAR_WIDTH, ".")


def _usage(share: Share) -> str:
    return f"{format_size(share.total)} of {format_size(share.capacity)}"


def _figures(share: Share) -> tuple[str, ...]:
    sizes = (*(getattr(share, part) for part in _PARTS), share.capacity - share.total)
    return (share.name, str(share.layers), *(format_size(size) if size else "-" for size in sizes))


def _summary(plan: Plan, longest_tokens: int) -> Iterator[str]:
    shape, context = plan.shape, min(plan.context, plan.trained_tokens)
    if not plan.fits:
        smaller = f" The largest context that does is {longest_tokens:,} tokens." if longest_tokens else ""
        yield f"It does not fit.{smaller}"
        return
    yield f"It fits. Pool: {shape.pool_tokens:,} tokens. Slots: {shape.slots}. Batch: {shape.batch_tokens} tokens."
    if context == plan.trained_tokens:
        yield f"The largest context is {context:,} tokens, all that the model was trained for."
    else:
        otherwise = f", and {longest_tokens:,} if it is placed again" if longest_tokens > context else ""
        yield f"The largest context is {context:,} tokens as it is placed here{otherwise}."
    if plan.placement.image_max_tokens:
        least = f"at least {plan.placement.image_min_tokens:,} and " if plan.placement.image_min_tokens else ""
        yield f"Images are scaled to {least}at most {plan.placement.image_max_tokens:,} tokens."
