"""Which of Ollama's runners a model's weights were made for. Whichever it is, llama.cpp runs them here."""

from typing import Any

import msgspec

from pannier.store import lists
from pannier.store.model import StoredModel


def runner(model: StoredModel) -> str:
    """A manifest with no label counts as `ggml`."""
    listed = next((child.runner for child in model.children), "")
    label = msgspec.json.decode(model.manifest_bytes.decode(errors="replace")).get("runner")
    return listed or (label if isinstance(label, str) else "") or "ggml"


def details(model: StoredModel) -> dict[str, Any]:
    return model.details() | {"runner": runner(model)}


def manifests(model: StoredModel) -> list[dict[str, Any]]:
    """The children of the model's list, whether or not they are stored."""
    children = lists.children_of(model.list_bytes) if model.list_bytes else None
    return [
        {
            "digest": f"sha256:{child.digest}",
            "runner": child.runner,
            "format": "safetensors" if child.runner == "mlx" else "gguf",
            "selected": child.digest == model.digest,
        }
        for child in children or ()
    ]
