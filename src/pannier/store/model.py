"""One model as the store holds it."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pannier.errors import BusyError, InvalidRequestError, NotFoundError, PannierError
from pannier.store import disk, lists, shards
from pannier.store.blobs import Blobs
from pannier.store.header import Header, HeaderError
from pannier.store.manifest import LAYER_PREFIX, Config, Layer, digest_hex, parse_manifest
from pannier.store.names import Name
from pannier.store.trees import Entry, entry_at

MAX_TEXT_LAYER_BYTES = 64 << 20


class DamagedError(PannierError):
    """A model's files are missing or have the wrong bytes."""

    def __init__(self, name: Name, cause: str) -> None:
        super().__init__(f"model '{name}' is damaged: {cause}; pull or create it again")


class StoredModel:
    """A manifest, with its layers read on first use. Treat every value as read-only: requests share them."""

    def __init__(
        self, name: Name, document: bytes, children: Mapping[lists.Child, bytes], entry: Entry, blobs: Blobs
    ) -> None:
        """`document` is a manifest, or a list of which `children` are in the store. The first of those is the model."""
        self.parsed_name = name
        self.name = str(name)
        self.children = children
        self.list_bytes = document if children else None
        self.modified = entry.modified  # seconds since the epoch
        self._entry, self._blobs = entry, blobs
        chosen = next(iter(children.values()), document)
        self.digest = hashlib.sha256(chosen).hexdigest()
        self.digests = {hashlib.sha256(document).hexdigest(), *(child.digest for child in children)}
        try:
            parse_manifest(chosen)
        except msgspec.DecodeError as error:
            raise DamagedError(name, f"its manifest cannot be read ({error})") from error
        self.manifest_bytes = lists.unanchored(chosen)
        self.manifest = parse_manifest(self.manifest_bytes)
        self.size = sum(layer.size for layer in self.manifest.blobs)

    @cached_property
    def config(self) -> Config:
        return self._json(self.manifest.config, Config)

    @cached_property
    def weights_key(self) -> tuple[tuple[str, ...], ...]:
        """Equal for models that can share a runner. Reads no file."""
        kinds = ("model", "projector", "adapter", *(["draft"] if self.manifest.of_kind("draft") else []))
        return tuple(tuple(digest_hex(layer.digest) for layer in self.manifest.of_kind(kind)) for kind in kinds)

    @cached_property
    def shards(self) -> tuple[Path, ...]:
        """The files of the weights: one, unless the GGUF is split."""
        if paths := self.paths("model"):
            with self.reading("its weights"):
                return shards.of_model(paths)
        what = "is hosted by a service" if self.config.remote_host else "has no GGUF weights"
        raise InvalidRequestError(f"model '{self.name}' {what}, so it cannot run here; pull a GGUF version of it")

    @property
    def weights(self) -> Path:
        """The file that has the metadata."""
        return self.shards[0]

    @cached_property
    def projector(self) -> Path | None:
        return next(iter(self.paths("projector")), None)

    @cached_property
    def adapters(self) -> tuple[Path, ...]:
        return self.paths("adapter")

    @property
    def draft(self) -> StoredModel | None:
        """Its DRAFT, as a model of its own."""
        if not (layers := self.manifest.of_kind("draft")):
            return None
        weights = replace(layers[0], media_type=LAYER_PREFIX + "model")
        document = msgspec.json.encode(replace(self.manifest, layers=(weights,)))
        return StoredModel(self.parsed_name, document, {}, self._entry, self._blobs)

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
        return self._header(self.shards)

    @property
    def projector_header(self) -> Header | None:
        return self._header((self.projector,)) if self.projector else None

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

    def variant(self, digest: str) -> StoredModel:
        """The child of this list that has the digest, or else the model itself."""
        others = [data for child, data in self.children.items() if child.digest == digest != self.digest]
        return StoredModel(self.parsed_name, others[0], {}, self._entry, self._blobs) if others else self

    def require_whole(self) -> None:
        """Every blob must be there, with its size. None is hashed."""
        for layer in self.manifest.blobs:
            with self.reading(f"blob {layer.digest[:19]}"):
                size = self._blobs.path(layer.digest).stat().st_size
            if size != layer.size:
                raise DamagedError(self.parsed_name, f"blob {layer.digest[:19]} has {size} bytes of {layer.size}")

    def read_ahead(self) -> None:
        """Read the small layers now, so that they outlive the model's removal. A damaged one fails when it is used."""
        for layer in ("config", "template", "system", "parameters", "messages"):
            with suppress(DamagedError):
                getattr(self, layer)

    def moved(self, move: Callable[[Path], Path]) -> StoredModel:
        """The same model with its GGUFs at other paths."""
        other = copy.copy(self)
        other.shards, other.adapters = tuple(map(move, self.shards)), tuple(map(move, self.adapters))
        other.projector = move(self.projector) if self.projector else None
        return other

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Tell damage from a removal, and both from a failure of the system."""
        try:
            yield
        except HeaderError as error:
            raise DamagedError(self.parsed_name, str(error).partition(";")[0]) from error
        except OSError as error:
            if not disk.is_absent(error):
                raise disk.read_failure(f"model '{self.name}'", error) from error
            with disk.readable(f"model '{self.name}'"):
                entry = entry_at(self._entry.path)
            if entry is None:
                raise NotFoundError(f"model '{self.name}' not found: it was removed a moment ago") from error
            if entry != self._entry:
                raise BusyError(f"model '{self.name}' was replaced a moment ago; send the request again") from error
            raise DamagedError(self.parsed_name, f"{what} cannot be read ({error.strerror})") from error

    def _header(self, paths: tuple[Path, ...]) -> Header:
        with self.reading("its weights"):
            return _remembered_header(paths, tuple((each.st_mtime_ns, each.st_size) for each in map(Path.stat, paths)))

    def _texts(self, kind: str) -> tuple[str, ...]:
        return tuple(self._read(layer).decode(errors="replace") for layer in self.manifest.of_kind(kind))

    def _json[T](self, layer: Layer, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self._read(layer), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedError(self.parsed_name, f"blob {layer.digest[:19]} cannot be read ({error})") from error

    def _read(self, layer: Layer) -> bytes:
        with self.reading(f"blob {layer.digest[:19]}"), self._blobs.path(layer.digest).open("rb") as file:
            data = file.read(min(layer.size + 1, MAX_TEXT_LAYER_BYTES))
        if hashlib.sha256(data).hexdigest() != layer.digest[7:].lower():
            cause = f"blob {layer.digest[:19]} does not match its digest, or is over {MAX_TEXT_LAYER_BYTES} bytes"
            raise DamagedError(self.parsed_name, cause)
        return data


@lru_cache(maxsize=16)
def _remembered_header(paths: tuple[Path, ...], stamps: tuple[tuple[int, int], ...]) -> Header:
    return shards.read(paths)
