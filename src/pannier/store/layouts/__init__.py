"""Ollama's own GGUF layouts, adapted so that upstream llama.cpp loads them. The store's blobs are never changed."""

import hashlib
from pathlib import Path

from pannier.planner.plan import Files
from pannier.store.layouts import copies, rules, tokens
from pannier.store.layouts.copies import Keep, Original, folders, forget, held_folder, sweep
from pannier.store.model import StoredModel

__all__ = ["folders", "forget", "held_folder", "runnable", "sweep"]


def runnable(
    model: StoredModel, cache_dir: Path, keep: Keep = lambda path, name: path, linked: StoredModel | None = None
) -> Files:
    """Return the model's files in a form that llama.cpp loads. The first call may have to copy them.

    The files of `linked` are used in place of the model's. Their headers are parsed only if a copy needs them.
    """
    name, header, projector_header, model = model.name, model.header, model.projector_header, linked or model
    with model.reading("its weights"):
        identity, overrides = _identity(model), tuple(tokens.llama3_overrides(header).items())
    makers = rules.weights_makers(header, name, has_projector=projector_header is not None)
    projector_makers = rules.projector_makers(projector_header, name) if projector_header else {}
    made: dict[str, Path] = {}
    if projector_makers and model.projector and (projector_header := model.projector_header):
        made |= copies.provide(Original(name, [model.projector], projector_header), projector_makers, cache_dir, keep)
    if makers:
        made |= copies.provide(Original(name, model.shards, model.header), makers, cache_dir, keep)
    weights, *more_weights = map(str, [made["weights"]] if makers else model.shards)
    projector = made.get("projector", model.projector)
    adapters = tuple(map(str, model.adapters))
    return Files(weights, str(projector) if projector else None, adapters, overrides, tuple(more_weights), identity)


def _identity(model: StoredModel) -> str:
    """The blobs' times are in it because a pull replaces a damaged blob under the same name."""
    times = [path.stat().st_mtime_ns for path in (*model.shards, model.projector, *model.adapters) if path]
    return hashlib.sha256(repr((model.weights_key, times, rules.REVISION)).encode()).hexdigest()[:32]
