"""One model as the store holds it."""

import hashlib
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pannier.errors import InvalidRequestError, PannierError
from pannier.store.blobs import Blobs
from pannier.store.header import Header, HeaderError, read_header
from pannier.store.manifest import Config, Layer, parse_manifest
from pannier.store.names import Name

MAX_TEXT_LAYER_BYTES = 64 << 20

T = TypeVar("T")


class DamagedError(PannierError):
    """A model's files are missing or unreadable."""

    def __init__(self, name: Name, cause: str) -> None:
        super().__init__(f"model '{name}' is damaged: {cause}; pull or create it again")


class StoredModel:
    """A manifest, with its layers read on first use. Treat every value as read-only: requests share them."""

    def __init__(self, name: Name, manifest_bytes: bytes, modified: float, blobs: Blobs) -> None:
        self.parsed_name = name
        self.name = str(name)
        self.manifest_bytes = manifest_bytes
        self.digest = hashlib.sha256(manifest_bytes).hexdigest()
        self.modified = modified  # seconds since the epoch
        self._blobs = blobs
        try:
            self.manifest = parse_manifest(manifest_bytes)
        except msgspec.DecodeError as error:
            raise DamagedError(name, f"its manifest cannot be read ({error})") from error
        self.size = sum(layer.size for layer in self.manifest.blobs)

    @cached_property
    def config(self) -> Config:
        return self._json(self.manifest.config, Config)

    @cached_property
    def weights(self) -> Path:
        if paths := self.paths("model"):
            return paths[-1]
        what = "is hosted by a service" if self.config.remote_host else "has no GGUF weights"
        raise InvalidRequestError(f"model '{self.name}' {what}, so it cannot run here; pull a GGUF version of it")

    @cached_property
    def projector(self) -> Path | None:
        return next(iter(self.paths("projector")), None)

    @cached_property
    def adapters(self) -> tuple[Path, ...]:
        return self.paths("adapter")

    @cached_property
    def template(self) -> str | None:
        """The Go template. A Jinja template is in the header."""
        return next(reversed(self._texts("template")), None)

    @cached_property
    def system(self) -> str:
        return next(reversed(self._texts("system")), "")

    @cached_property
    def licenses(self) -> tuple[str, ...]:
        return self._texts("license")

    @cached_property
    def parameters(self) -> dict[str, Any]:
        layers = self.manifest.of_kind("params")
        return {key: value for layer in layers for key, value in self._json(layer, dict[str, Any]).items()}

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """Messages in the shape of /api/chat's."""
        layers = self.manifest.of_kind("messages")
        return self._json(layers[-1], list[dict[str, Any]]) if layers else []

    @property
    def header(self) -> Header:
        return self._header(self.weights)

    @property
    def projector_header(self) -> Header | None:
        return self._header(self.projector) if self.projector else None

    def details(self) -> dict[str, Any]:
        layers = self.manifest.of_kind("model")
        return {
            "parent_model": layers[-1].origin if layers else "",
            "format": self.config.model_format or "gguf",
            "family": self.config.model_family,
            "families": list(self.config.model_families or ()),
            "parameter_size": self.config.model_type,
            "quantization_level": self.config.file_type,
        }

    def paths(self, kind: str) -> tuple[Path, ...]:
        return tuple(self._blobs.path(layer.digest) for layer in self.manifest.of_kind(kind))

    def _header(self, path: Path) -> Header:
        try:
            stat = path.stat()
            return _remembered_header(path, stat.st_mtime_ns, stat.st_size)
        except OSError as error:
            raise DamagedError(self.parsed_name, f"its weights cannot be read ({error.strerror})") from error
        except HeaderError as error:
            raise DamagedError(self.parsed_name, str(error).partition(";")[0]) from error

    def _texts(self, kind: str) -> tuple[str, ...]:
        return tuple(self._read(layer).decode(errors="replace") for layer in self.manifest.of_kind(kind))

    def _json(self, layer: Layer, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self._read(layer), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedError(self.parsed_name, f"blob {layer.digest[:19]} cannot be read ({error})") from error

    def _read(self, layer: Layer) -> bytes:
        try:
            with self._blobs.path(layer.digest).open("rb") as file:
                data = file.read(min(layer.size + 1, MAX_TEXT_LAYER_BYTES))
        except OSError as error:
            cause = f"blob {layer.digest[:19]} cannot be read ({error.strerror})"
            raise DamagedError(self.parsed_name, cause) from error
        if hashlib.sha256(data).hexdigest() != layer.digest[7:].lower():
            cause = f"blob {layer.digest[:19]} does not match its digest, or is over {MAX_TEXT_LAYER_BYTES} bytes"
            raise DamagedError(self.parsed_name, cause)
        return data


@lru_cache(maxsize=16)
def _remembered_header(path: Path, modified_ns: int, size: int) -> Header:
    return read_header(path)
