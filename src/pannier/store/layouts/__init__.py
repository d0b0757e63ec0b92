"""Ollama's own GGUF layouts, adapted so that upstream llama.cpp loads them. The store's blobs are never changed."""

from pathlib import Path

from pannier.planner.plan import Files
from pannier.store.layouts import copies, rules, text
from pannier.store.layouts.copies import forget, sweep
from pannier.store.model import StoredModel

__all__ = ["forget", "runnable", "sweep"]


def runnable(model: StoredModel, cache_dir: Path) -> Files:
    """Return the model's files in a form that llama.cpp loads. The first call may have to copy them."""
    header, weights, projector = model.header, model.weights, model.projector
    if projector_header := model.projector_header:
        rules.check_projector(projector_header, model.name)
    if rule := rules.rule_for(header, model.name):
        makers = {"weights": rule.text}
        if rule.vision and rules.has_vision(header) and not projector:
            makers["projector"] = rule.vision
        paths = copies.provide(model, makers, cache_dir)
        weights, projector = paths["weights"], paths.get("projector", projector)
    overrides = tuple(text.llama3_overrides(header).items())
    return Files(str(weights), str(projector) if projector else None, tuple(map(str, model.adapters)), overrides)
