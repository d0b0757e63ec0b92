"""The folder of models, in Ollama's format. Reading takes no lock and writes nothing."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from pannier.errors import NotFoundError, PannierError
from pannier.store import disk, layouts, references
from pannier.store.blobs import Blobs
from pannier.store.manifest import digest_hex, parse_manifest
from pannier.store.model import DamagedError, StoredModel
from pannier.store.names import Name, parse_name

log = logging.getLogger(__name__)


class MissingBlobError(PannierError):
    """A blob was removed while a model that needs it was being made."""


class Store:
    def __init__(self, root: Path, cache_dir: Path, *, keep_unused: bool = False) -> None:
        self.root = root
        self.cache_dir = cache_dir
        self.blobs = Blobs(root / "blobs")
        self._manifests = root / "manifests"
        self._keep_unused = keep_unused
        self._known: dict[Name, tuple[tuple[int, int, int], StoredModel]] = {}

    def get(self, name: str) -> StoredModel:
        parsed = parse_name(name)
        if model := self._load(parsed) or self._load(self._spelling(parsed)):
            return model
        raise NotFoundError(f"model '{name}' not found")

    def models(self) -> list[StoredModel]:
        """Every model whose manifest can be read, newest first."""
        models = []
        for name in self._names():
            with suppress(DamagedError):
                if not name.problem and (model := self._load(name)):
                    models.append(model)
        return sorted(models, key=lambda model: -model.modified)

    def put(self, name: Name, manifest_bytes: bytes) -> None:
        """Make a model appear, all at once, and remove the blobs that only its predecessor used."""
        with self._locked():
            for layer in parse_manifest(manifest_bytes).blobs:
                if not self.blobs.has(layer):
                    raise MissingBlobError(f"blob {layer.digest} is missing or has the wrong size; try again")
            path = self._path(self._spelling(name))
            if not path.exists():
                path = self._path(self._spelling(_respelled(name, self._names())))
            replaced = _blobs_of(path)
            self._manifests.mkdir(exist_ok=True)
            staged = self._manifests / ".staged"  # too shallow to be taken for a manifest
            staged.write_bytes(manifest_bytes)
            disk.publish(staged, path)
            if not self._keep_unused:
                self._remove_unused(replaced or ())

    def copy(self, source: str, destination: str) -> None:
        self.put(parse_name(destination), self.get(source).manifest_bytes)

    def delete(self, name: str) -> None:
        parsed = parse_name(name)
        if not os.path.isfile(self._path(self._spelling(parsed))):  # noqa: PTH113 (never raises)
            raise NotFoundError(f"model '{name}' not found")
        with self._locked():
            path = self._path(spelled := self._spelling(parsed))
            used = _blobs_of(path)
            path.unlink(missing_ok=True)
            self._known.pop(spelled, None)
            with suppress(OSError):
                for folder in path.parents[:3]:
                    folder.rmdir()
            self._remove_unused(used or ())

    def tidy(self) -> None:
        """Remove what Pannier's interrupted writes left behind, and never a blob. For start-up."""
        layouts.sweep(self.blobs.folder, self.cache_dir)
        if os.access(self.blobs.folder, os.W_OK):
            self.blobs.sweep()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Held while manifests change, so that no blob is removed between being checked and being named."""
        with disk.explained():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / "pannier.lock"):
                yield

    def _remove_unused(self, candidates: Iterable[str]) -> None:
        for digits in self._unused(candidates):
            self.blobs.path(f"sha256:{digits}").unlink(missing_ok=True)
            layouts.forget(f"sha256:{digits}", self.cache_dir)

    def _unused(self, candidates: Iterable[str]) -> set[str]:
        if not (unused := set(candidates)):
            return unused
        found = references.survey(self.root, self.cache_dir)
        if found.doubts:
            log.warning("Keeping blobs that may still be needed: %s.", found.doubts[0])
            return set()
        return unused - found.needed

    def _path(self, name: Name) -> Path:
        return self._manifests.joinpath(*name)

    def _load(self, name: Name) -> StoredModel | None:
        path = self._path(name)
        try:
            stat = path.stat()
            stamp = (stat.st_mtime_ns, stat.st_size, stat.st_ino)
            known = self._known.get(name)
            if known is None or known[0] != stamp:
                model = StoredModel(self._spelling(name), path.read_bytes(), stat.st_mtime, self.blobs)
                known = self._known[name] = (stamp, model)
        except PermissionError as error:
            raise DamagedError(name, "the server's user may not read its manifest") from error
        except OSError:
            return None
        return known[1]

    def _spelling(self, name: Name) -> Name:
        """The name as the store spells it, as far as it is there: lookups ignore case."""
        paths: list[tuple[str, ...]] = [()]
        for part in name:
            alike = [
                (*path, entry)
                for path in paths
                for entry in _entries(self._manifests.joinpath(*path))
                if entry.isascii() and entry.lower() == part.lower()
            ]
            paths = sorted(alike, key=lambda path: (path != name[: len(path)], path)) or [(*paths[0], part)]
        return Name(*paths[0])

    def _names(self) -> list[Name]:
        """Every file at a manifest's depth."""
        level: list[tuple[str, ...]] = [()]
        for _ in Name._fields:
            level = [
                (*parts, entry)
                for parts in level
                for entry in _entries(os.sep.join((str(self._manifests), *parts)))  # noqa: PTH118 (faster)
            ]
        return [Name(*parts) for parts in level]


def _respelled(name: Name, others: list[Name]) -> Name:
    """Ollama looks for each part of a name as any other model spells it, so a new name must follow suit."""
    known = {(role, part.lower()): part for other in others for role, part in enumerate(other)}
    return Name(*(known.get((role, part.lower()), part) for role, part in enumerate(name)))


def _entries(folder: Path | str) -> list[str]:
    try:
        return [entry for entry in os.listdir(folder) if not entry.startswith(".")]  # noqa: PTH208 (faster)
    except OSError:
        return []


def _blobs_of(manifest_path: Path) -> set[str] | None:
    """The digits of the digests that a manifest names; None if it cannot be read."""
    try:
        return {digest_hex(layer.digest) for layer in parse_manifest(manifest_path.read_bytes()).blobs}
    except (OSError, msgspec.DecodeError):
        return None
