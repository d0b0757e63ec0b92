"""GGUF files and stores for the tests of the store."""

import gguf
import numpy as np

from pannier.store.blobs import hash_file
from pannier.store.create.creating import Creation, create
from pannier.store.manifest import LAYER_PREFIX


def small(path, seed=0, architecture="llama", *, tokens=3, split=0):
    """Write a sound GGUF that is no model. Returns its path or, with `split` tensors to a file, those of its parts."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_file_type(0)
    writer.add_token_list([f"t{n}" for n in range(tokens)])
    for n in range(5):
        writer.add_tensor(f"blk.0.w{n}.weight", np.random.default_rng([seed, n]).random((3, 101 + n), np.float32))
    return _written(writer, path, split)


def split(path, tensors_per_shard):
    """Write the shards of a GGUF beside it, and return their paths."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(
        path, reader.fields["general.architecture"].contents(), split_max_tensors=tensors_per_shard
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return _written(writer, path, split=True)


def _written(writer, path, split):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-0*.gguf")) if split else path


def tensors_of(*paths):
    """Every tensor's bytes, by the reference reader."""
    return {tensor.name: tensor.data.tobytes() for path in paths for tensor in gguf.GGUFReader(path).tensors}


def upload(store, *paths):
    return {path.name: store.blobs.add_bytes(path.read_bytes(), LAYER_PREFIX).digest for path in paths}


def make(store, name, *paths, **fields):
    """Create a model in this process."""
    creation = Creation(model=name, files=upload(store, *paths), **fields)
    creation.check()
    create(store, creation, lambda progress: None)
    return store.get(name)


def assert_sound(store):
    """Every manifest is readable and has all its blobs, and every blob has the bytes that its name promises."""
    models = store.models()
    assert len(models) == len(list(store.root.glob("manifests/*/*/*/*")))
    assert all(store.blobs.has(layer) for model in models for layer in model.manifest.blobs)
    for path in store.blobs.folder.glob("sha256*"):
        assert hash_file(path) == path.name.replace("-", ":")
