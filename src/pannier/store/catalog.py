"""Finds models by name or digest, and remembers each until its files change. It takes no lock and writes nothing."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from pannier.errors import InvalidRequestError, NotFoundError
from pannier.store import disk, lists
from pannier.store.blobs import Blobs
from pannier.store.model import DamagedError, StoredModel
from pannier.store.names import Name, digest_in, parse_name
from pannier.store.trees import Entry, Trees, entry_at


class _Known(NamedTuple):
    entry: Entry
    model: StoredModel
    children: tuple[tuple[str, bool], ...]  # the paths of a list's children, and whether each was there


class Catalog:
    def __init__(self, root: Path, trees: Trees, blobs: Blobs) -> None:
        self._root, self._trees, self._blobs = root, trees, blobs
        self._known: dict[str, _Known] = {}

    def get(self, text: str) -> StoredModel:
        name = parse_name(text)
        with self.reading():
            entry = _first(self._trees.places(name))
            if entry and (model := self._remembered(entry)):
                return model
            for spelled, paths in self._trees.spellings(name):
                if model := self._load(spelled, [entry.path] if entry and entry.path in paths else paths):
                    return model
        if models := self.with_digest(name):
            return models[0]
        raise NotFoundError(f"model '{text}' not found")

    def models(self) -> list[StoredModel]:
        """Every model whose manifest is sound, newest first."""
        models = []
        with self.reading():
            found = self._trees.walk()
            for name, paths in found.items():
                with suppress(DamagedError):
                    if model := self._load(name, paths):
                        models.append(model)
        for path in self._known.copy().keys() - {path for paths in found.values() for path in paths}:
            self._known.pop(path, None)
        shadows = {lists.shadow_name(child.digest) for model in models for child in model.children}
        return sorted((each for each in models if each.parsed_name not in shadows), key=lambda each: -each.modified)

    def with_digest(self, name: Name) -> list[StoredModel]:
        """If the name is the start of a digest, the model that has it, under each of its names."""
        if not (digits := digest_in(name)):
            return []
        found = [
            (digest, model)
            for model in sorted(self.models(), key=lambda model: model.name)
            for digest in model.digests
            if digest.startswith(digits)
        ]
        if len({digest for digest, _ in found}) > 1:
            raise InvalidRequestError(f"the digests of several models start with {digits}; give more digits")
        return [model.variant(digest) for digest, model in found]

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            what = "the model store"
            with suppress(TypeError, ValueError):
                what = f"{Path(error.filename).relative_to(self._root).as_posix()} in the model store"
            raise disk.read_failure(what, error) from error

    def _remembered(self, entry: Entry) -> StoredModel | None:
        known = self._known.get(entry.path)
        if known and known.entry == entry and all(bool(disk.stat(path)) == was for path, was in known.children):
            return known.model
        return None

    def _load(self, name: Name, paths: list[str]) -> StoredModel | None:
        for _ in range(2):
            with suppress(FileNotFoundError):  # removed or replaced between being seen and being read
                entry = _first(paths)
                return (self._remembered(entry) or self._read(name, entry)) if entry else None
        return None

    def _read(self, name: Name, entry: Entry) -> StoredModel:
        path = Path(entry.path)
        source = path.resolve() if path.is_symlink() else path
        data = source.read_bytes()
        if re.fullmatch(r"sha256-[0-9a-f]{64}", source.name) and source != path:
            _verify(name, data, source.name[7:])
        try:
            children = lists.children_of(data)
        except msgspec.DecodeError as error:
            raise DamagedError(name, f"its manifest cannot be read ({error})") from error
        local = local_children(name, children or (), self._blobs)
        if children is not None and not local:
            raise DamagedError(name, "none of the manifests that it lists is in the store")
        model = StoredModel(name, data, local, entry, self._blobs)
        blobs = [child for child in children or () if not child.inline]
        watched = tuple((str(self._blobs.path(f"sha256:{child.digest}")), child in local) for child in blobs)
        self._known[entry.path] = _Known(entry, model, watched)
        return model


def local_children(name: Name, children: Iterable[lists.Child], blobs: Blobs) -> dict[lists.Child, bytes]:
    """The manifests of those children that are here. A pull brings only one."""
    local = {}
    for child in children:
        with suppress(FileNotFoundError):
            data = child.inline or blobs.path(f"sha256:{child.digest}").read_bytes()
            _verify(name, data, child.digest)
            local[child] = data
    return local


def _verify(name: Name, manifest: bytes, digits: str) -> None:
    if hashlib.sha256(manifest).hexdigest() != digits:
        raise DamagedError(name, f"its manifest sha256:{digits[:12]} does not match its digest")


def _first(paths: Iterable[str]) -> Entry | None:
    return next(filter(None, map(entry_at, paths)), None)
