"""Writes a store as Ollama 0.40 does, without using Pannier's own code for it."""

import hashlib
import json
import os

from pannier.store.manifest import CONFIG_TYPE, LAYER_PREFIX, LIST_TYPE, MANIFEST_TYPE


def blob(store, data, media_type=""):
    """Write a blob, and return its entry in a manifest."""
    digits = hashlib.sha256(data).hexdigest()
    store.blobs.folder.mkdir(parents=True, exist_ok=True)
    (store.blobs.folder / f"sha256-{digits}").write_bytes(data)
    return {"mediaType": media_type, "digest": f"sha256:{digits}", "size": len(data)}


def manifest(store, *weights, runner="llamacpp", drafts=(), **texts):
    """Write the blobs of a model, and return its manifest."""
    files = [*(("model", path) for path in weights), *(("draft", path) for path in drafts)]
    layers = [(kind, path.read_bytes()) for kind, path in files] + [
        (kind, text.encode()) for kind, text in texts.items()
    ]
    return {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": blob(store, b'{"model_format":"gguf","model_family":"llama"}', CONFIG_TYPE),
        "layers": [blob(store, data, LAYER_PREFIX + kind) for kind, data in layers],
        "runner": runner,
        "format": "gguf",
    }


def manifest_list(store, *children):
    """A list of these manifests, after one for MLX that was never downloaded."""
    entries = [
        ("mlx", "sha256:" + "a" * 64),
        *((each["runner"], blob(store, encoded(each))["digest"]) for each in children),
    ]
    listed = [{"mediaType": MANIFEST_TYPE, "digest": digest, "runner": runner} for runner, digest in entries]
    return {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": listed}


def name_new(store, path, document, *, link=True):
    """Name a manifest or a list in the new tree. `path` is below the default host and namespace unless it has them."""
    entry = store.root / "manifests-v2" / (path if path.count("/") == 3 else f"ollama.com/library/{path}")
    entry.parent.mkdir(parents=True, exist_ok=True)
    digest = blob(store, encoded(document))["digest"]
    if link:
        entry.symlink_to(f"../../../../blobs/{digest.replace(':', '-')}")
    else:
        entry.write_bytes(encoded(document))
    return entry


def name_old(store, path, document, *anchored):
    """Name a manifest in the old tree, with a layer for each of the `anchored` manifests and lists."""
    entry = store.root / "manifests" / (path if path.count("/") == 3 else f"registry.ollama.ai/library/{path}")
    entry.parent.mkdir(parents=True, exist_ok=True)
    layers = [*document["layers"], *(blob(store, encoded(each), each["mediaType"]) for each in anchored)]
    entry.write_bytes(encoded(document | {"layers": layers}))
    return entry


def pulled(store, path, child):
    """What a pull of a list leaves. Returns the list."""
    the_list = manifest_list(store, child)
    name_new(store, path, the_list)
    name_old(store, path, child, the_list, child)
    return the_list


def converted(store, path, original, result):
    """What Ollama's conversion of an old layout leaves. Returns the list."""
    the_list = manifest_list(store, original, result)
    name_new(store, path, the_list)
    name_old(store, path, original)
    name_old(store, f"llamacpp/{digest_of(result)}", result)
    return the_list


def encoded(document):
    return json.dumps(document).encode()


def digest_of(document):
    return hashlib.sha256(encoded(document)).hexdigest()


def blob_names(store):
    return {path.name for path in store.blobs.folder.glob("sha256-*")}


def age_blobs(store):
    """Make every blob old enough to be pruned, and return their names."""
    for name in (names := blob_names(store)):
        os.utime(store.blobs.folder / name, (0, 0))
    return names


def entries(store):
    """The files of both trees."""
    return {path.relative_to(store.root).as_posix() for path in store.root.glob("manifests*/*/*/*/*")}
