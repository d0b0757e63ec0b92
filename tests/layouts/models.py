"""Small files with the marks of a layout, and a store to hold them."""

import json

import numpy as np

from pannier.store.names import parse_name
from tests.support import tiny


def marked(folder, architecture, keys=None, tensors=()):
    """A file with these keys and tensor names, and nothing that would run."""
    data = {name: np.zeros((2, 32), np.float32) for name in tensors}
    return tiny.save(folder / f"{architecture}.gguf", architecture, keys or {}, data)


def old_gptoss(folder, seed=0):
    """Enough of Ollama's gpt-oss layout to be adapted."""
    draw = tiny.Draw(seed)
    tensors = {"blk.0.attn_sinks": draw.values(3), "blk.0.ffn_gate_exps.weight": draw.values(4, 96, 128)}
    return tiny.save(folder / "gptoss.gguf", "gptoss", {"gptoss.block_count": 1}, tensors)


def stored(store, name, **files):
    """Move files into the store, each as the layer that its keyword names, and return the model."""
    layers = [store.blobs.add_file(path, f"application/vnd.ollama.image.{kind}") for kind, path in files.items()]
    config = store.blobs.add_bytes(b"{}", "application/vnd.docker.container.image.v1+json")
    config, *layers = (
        {"mediaType": each.media_type, "digest": each.digest, "size": each.size} for each in (config, *layers)
    )
    store.put(parse_name(name), json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode())
    return store.get(name)
