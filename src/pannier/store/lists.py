"""Manifest lists, which give one name a manifest per runner, and what stands in for them before Ollama 0.40."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE, Digest, digest_hex
from pannier.store.names import DEFAULT_HOST, DEFAULT_NAMESPACE, Name

# The runners whose weights are GGUF, best first: llama.cpp loads a `llamacpp` child without an adapted copy.
RUNNERS = ("llamacpp", "ggml")


class Child(NamedTuple):
    runner: str
    digest: str  # its 64 digits
    inline: bytes | None  # the manifest, if the list holds it; otherwise it is a blob


class _List(msgspec.Struct, rename="camel"):
    media_type: str = ""
    manifests: list[msgspec.Raw] | None = None


class _Entry(msgspec.Struct, rename="camel"):
    media_type: str = ""
    runner: str = ""
    digest: Digest | None = None
    layers: list[msgspec.Raw] | None = None


def children_of(data: bytes) -> list[Child] | None:
    """The children of a list, best first; None if `data` is no list. Raises msgspec.DecodeError."""
    document = msgspec.json.decode(data.decode(errors="replace"), type=_List)
    if document.media_type != LIST_TYPE:
        return None
    children = []
    for raw in document.manifests or ():
        entry = msgspec.json.decode(raw, type=_Entry)
        if entry.media_type in ("", MANIFEST_TYPE):
            runner = entry.runner.strip().lower()
            if entry.digest and not entry.layers:
                children.append(Child(runner, digest_hex(entry.digest), None))
            else:
                children.append(Child(runner, hashlib.sha256(raw).hexdigest(), bytes(raw)))
    return sorted(children, key=lambda child: (*RUNNERS, child.runner).index(child.runner))


def anchor(manifest: bytes, the_list: bytes, children: Sequence[bytes]) -> bytes:
    """What an older Ollama finds under a list's name: a child, with layers that keep it from removing the manifests."""
    document = json.loads(manifest.decode(errors="replace"))
    document["layers"] = [
        *(document["layers"] or ()),
        *(
            {"mediaType": kind, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}
            for kind, data in ((LIST_TYPE, the_list), *((MANIFEST_TYPE, child) for child in children))
        ),
    ]
    return msgspec.json.encode(document)


def unanchored(manifest: bytes) -> bytes:
    """A sound manifest without the layers that `anchor` adds. Any other is returned byte for byte."""
    document = json.loads(manifest.decode(errors="replace"))
    layers = [layer for layer in document["layers"] or () if layer["mediaType"] not in (LIST_TYPE, MANIFEST_TYPE)]
    if len(layers) == len(document["layers"] or ()):
        return manifest
    return msgspec.json.encode(document | {"layers": layers})


def shadow_name(child_digest: str) -> Name:
    """The name that keeps an older Ollama from removing the blobs of a `llamacpp` child that is not anchored."""
    return Name(DEFAULT_HOST, DEFAULT_NAMESPACE, "llamacpp", child_digest)
