"""Ollama's own GGUF layouts, adapted so that upstream llama.cpp loads them. The store's blobs are never changed."""

import hashlib
from pathlib import Path

from pannier.planner.plan import Files
from pannier.store.layouts import copies, rules, text
from pannier.store.layouts.copies import Keep, folders, forget, held_folder, sweep
from pannier.store.model import StoredModel

__all__ = ["folders", "forget", "held_folder", "runnable", "sweep"]


def runnable(model: StoredModel, cache_dir: Path, keep: Keep = lambda path, name: path) -> Files:
    """Return the model's files in a form that llama.cpp loads. The first call may have to copy them."""
    header, shards, projector = model.header, model.shards, model.projector
    if projector_header := model.projector_header:
        rules.check_projector(projector_header, model.name)
    with model.reading("its weights"):
        identity, overrides = _identity(model), tuple(text.llama3_overrides(header).items())
    if rule := rules.rule_for(header, model.name):
        makers = {"weights": rule.text}
        if rule.vision and rules.has_vision(header) and not projector:
            makers["projector"] = rule.vision
        paths = copies.provide(model, makers, cache_dir, keep)
        shards, projector = (paths["weights"],), paths.get("projector", projector)
    weights, *more_weights = map(str, shards)
    adapters = tuple(map(str, model.adapters))
    return Files(weights, str(projector) if projector else None, adapters, overrides, tuple(more_weights), identity)


def _identity(model: StoredModel) -> str:
    """The blobs' times are in it because a pull replaces a damaged blob under the same name."""
    times = [path.stat().st_mtime_ns for path in (*model.shards, model.projector, *model.adapters) if path]
    return hashlib.sha256(repr((model.weights_key, times, rules.REVISION)).encode()).hexdigest()[:32]
