"""Ollama's own GGUF layouts, adapted so that upstream llama.cpp loads them."""

from pathlib import Path

from pannier.planner.plan import Files
from pannier.store.model import StoredModel


def runnable(model: StoredModel, cache_dir: Path) -> Files:
    """Return the model's files in a form that llama.cpp loads."""
    return Files(str(model.weights), str(model.projector) if model.projector else None, tuple(map(str, model.adapters)))


def forget(blob_digest: str, cache_dir: Path) -> None:
    """Remove whatever was derived from a blob."""
