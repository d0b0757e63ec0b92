"""Small files with the marks of a layout, and a store to hold them."""

import json
from contextlib import closing

import gguf
import numpy as np

from pannier.engine.embed.embedder import Embedder
from pannier.engine.ipc.work import Passages
from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.planner.plan import ContextShape, Placement
from pannier.store.header import read_header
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


def contents(path):
    """A GGUF's keys and its tensors in float32, to be changed and given to `tiny.save`."""
    header = read_header(path)
    keys = {
        key: header.array(key) or None if stored.item_type is not None else header.metadata[key]
        for key, stored in header.fields.items()
        if not key.startswith("general.")
    }
    return keys, {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def embedded(files, *texts, query=None):
    """What Pannier's engine gives for the texts, in one row: their vectors, or with a query their scores."""
    shape = ContextShape(pool_tokens=512, slots=1, batch_tokens=512, max_outputs=512)
    with (
        closing(loading.load_model(files, Placement())) as model,
        closing(Context(model, shape, 1, [], 64 << 20)) as context,
    ):
        embedder = Embedder(context)
        embedder.submit(0, embedder.tokenize(Passages(list(texts), 512, True, query)))
        outcomes = {}
        while embedder.busy:
            outcomes |= embedder.step()
        return np.frombuffer(outcomes[0].float32, np.float32)


def stored(store, name, **files):
    """Move files into the store, each as the layer that its keyword names, and return the model."""
    layers = [store.blobs.add_file(path, f"application/vnd.ollama.image.{kind}") for kind, path in files.items()]
    config = store.blobs.add_bytes(b"{}", "application/vnd.docker.container.image.v1+json")
    config, *layers = (
        {"mediaType": each.media_type, "digest": each.digest, "size": each.size} for each in (config, *layers)
    )
    store.put(parse_name(name), json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode())
    return store.get(name)
