"""Manifests and configs, in Ollama's format."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pannier.errors import InvalidRequestError

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
LAYER_PREFIX = "application/vnd.ollama.image."

_DIGEST = r"^sha256[:-][0-9a-fA-F]{64}\Z"

Digest = Annotated[str, Meta(pattern=_DIGEST)]


class Layer(Struct, frozen=True, rename="camel", omit_defaults=True):
    media_type: str
    digest: Digest
    size: Annotated[int, Meta(ge=0)]
    origin: str = msgspec.field(name="from", default="")  # the model that the layer was inherited from

    @property
    def kind(self) -> str:
        kind = self.media_type.removeprefix(LAYER_PREFIX)
        return "template" if kind == "prompt" else kind


class Manifest(Struct, frozen=True, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = MANIFEST_TYPE
    config: Layer
    layers: tuple[Layer, ...] | None  # Go writes an empty list as null

    @property
    def blobs(self) -> tuple[Layer, ...]:
        return (*(self.layers or ()), self.config)

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers or () if layer.kind == kind]


class Config(Struct, frozen=True, omit_defaults=True):
    model_format: str = ""
    model_family: str = ""
    model_families: tuple[str, ...] | None = None
    model_type: str = ""  # the parameter count, such as "8.0B"
    file_type: str = ""
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    capabilities: tuple[str, ...] | None = None
    context_length: int = 0
    embedding_length: int = 0
    base_name: str = ""
    draft: dict[str, Any] | None = None  # Ollama's description of the draft layers
    remote_host: str = ""  # a hosted model, which has no weights
    architecture: str = ""
    os: str = ""
    source: str = ""  # Pannier's own: stands for the Hugging Face files that the model was made from


def parse_manifest(data: bytes) -> Manifest:
    """Raises msgspec.DecodeError."""
    return msgspec.json.decode(data.decode(errors="replace"), type=Manifest)


def digest_hex(digest: str) -> str:
    """The 64 digits of a digest, in lower case."""
    if not re.match(_DIGEST, digest):
        raise InvalidRequestError("invalid digest format: expected sha256: and 64 hexadecimal digits")
    return digest[7:].lower()
