"""`pannier plan --all`: a plan for each quantisation in a Hugging Face repository."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from pannier.cli import planning
from pannier.cli.display.progress import reporting
from pannier.cli.display.terminal import note, printable, table
from pannier.cli.planning import Overrides
from pannier.errors import PannierError
from pannier.fleet.placing import Placer
from pannier.planner.plan import describe
from pannier.planner.quantizations import Candidate, recommend
from pannier.settings import Settings
from pannier.store.names import parse_name
from pannier.store.remote import HUB_HOSTS
from pannier.store.remote.hub import Hub
from pannier.store.remote.stand_in import stand_in
from pannier.store.remote.web import Policy
from pannier.units import format_size


def show(model: str, overrides: Overrides, *, as_json: bool) -> None:
    name, settings = parse_name(model), Settings.from_env()
    if name.host.lower() not in HUB_HOSTS:
        raise PannierError("--all takes a name like hf.co/USER/REPOSITORY; find one with `pannier search WORDS`")
    repository = f"{name.host}/{name.repository}"
    with closing(Hub(name, Policy(settings.allowed_registries))) as hub:
        tags = hub.tags()
    if not tags:
        raise PannierError(f"{repository} has no GGUF model; look for one with `pannier search {name.model}`")
    candidates = sorted(_candidates(repository, tags, overrides, settings), key=lambda each: each.size)
    if not candidates:
        raise PannierError(f"no quantisation of {repository} could be planned; the warnings say why")
    best = recommend(candidates)
    if as_json:
        rows = [
            {"tag": each.tag, "size": each.size, "longest_context": each.longest_tokens, **describe(each.plan)}
            for each in candidates
        ]
        print(json.dumps({"recommended": best and best[0].tag, "quantizations": rows}))
        return
    print(table([("TAG", "SIZE", "RUNS ON", "LONGEST CONTEXT"), *map(_row, candidates)]), end="\n\n")
    if best:
        print(printable(f"Recommended: {best[0].tag}, {best[1]}."))
        print(printable(f"pannier pull {repository}:{best[0].tag}"))
    else:
        print("None fits. Free some memory, or choose a smaller model or context.")


def _candidates(repository: str, tags: list[str], overrides: Overrides, settings: Settings) -> Iterator[Candidate]:
    """One that cannot be planned is left out with a warning."""
    warnings = []
    with reporting() as report:
        for tag in tags:
            report({"status": f"planning {tag}"})
            try:
                yield _candidate(f"{repository}:{tag}", tag, overrides, settings)
            except PannierError as error:
                warnings.append(printable(f"Warning: {tag} is left out: {error}"))
    for warning in warnings:
        note(warning)


def _candidate(name: str, tag: str, overrides: Overrides, settings: Settings) -> Candidate:
    with tempfile.TemporaryDirectory() as folder:
        files = stand_in(name, settings, Path(folder))
        size = sum(Path(path).stat().st_size for path in (files.weights, files.projector) if path)
        # These measurements are never asked for again, and would push those of stored models out of the cache.
        placer = Placer(dataclasses.replace(settings, cache_dir=Path(folder)))
        options = planning.options_for(name, settings)
        return Candidate(tag, size, *planning.make(placer, files, options, overrides, settings))


def _row(candidate: Candidate) -> tuple[str, ...]:
    plan = candidate.plan
    used = [share for share in plan.shares if share.layers]
    places = [f"{share.name} ({share.layers} layers)" if len(used) > 1 else share.name for share in used]
    place = " + ".join(places) + (", experts on CPU" if plan.placement.host_experts else "")
    if plan.host_share.projector and plan.placement.layers:
        place += ", projector on CPU"
    context = f"{candidate.longest_tokens:,}" if candidate.longest_tokens else "-"
    return candidate.tag, format_size(candidate.size), place if plan.fits else "does not fit", context
