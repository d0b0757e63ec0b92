"""The folder of models, in Ollama's format. Every change is right for Ollama both before and since 0.40."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pannier.errors import InvalidRequestError, NotFoundError, PannierError
from pannier.store import disk, holding, layouts, lists, references
from pannier.store.blobs import Blobs
from pannier.store.catalog import Catalog, local_children
from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE, parse_manifest
from pannier.store.model import StoredModel
from pannier.store.names import Name, digest_in, parse_name
from pannier.store.trees import Trees

log = logging.getLogger(__name__)


class MissingBlobError(PannierError):
    """A blob was removed while a model that needs it was being made."""


class Store:
    """`put`, `copy` and `delete` return a notice for the user if they had to keep blobs, and otherwise ""."""

    def __init__(self, root: Path, cache_dir: Path, *, keep_unused: bool = False) -> None:
        self.root = root
        self.cache_dir = cache_dir
        self.blobs = Blobs(root / "blobs")
        self._trees = Trees(root)
        self._catalog = Catalog(root, self._trees, self.blobs)
        self._keep_unused = keep_unused

    def get(self, name: str) -> StoredModel:
        """The model with this name, in any case, or with a digest that starts so."""
        return self._catalog.get(name)

    def models(self) -> list[StoredModel]:
        """Every model whose manifest is sound, newest first."""
        return self._catalog.models()

    def hold(self, model: StoredModel) -> holding.Held:
        """Files that llama.cpp loads and that outlive the model's removal. Blocks while it adapts them."""
        return holding.hold(model, self.models, self.blobs, self.cache_dir)

    def put(self, name: Name, document: bytes) -> str:
        """Give the name to a manifest or a list, all at once, and remove the blobs that only its predecessor used."""
        if len(digest_in(name)) == 64:
            raise InvalidRequestError(f"Ollama would take the name '{name}' for a digest; choose another")
        with self.locked():
            name, paths = self._entries(name) or (self._trees.respelled(name), [])
            replaced = self._blobs_of(paths)
            if (children := lists.children_of(document)) is None:
                self._require_blobs(document)
                self._trees.write(name, document, None, paths)
            else:
                self._put_list(name, document, local_children(name, children, self.blobs), paths)
            return "" if self._keep_unused else self._free(replaced)

    def copy(self, source: str, destination: str) -> str:
        model = self.get(source)
        return self.put(parse_name(destination), model.list_bytes or model.manifest_bytes)

    def delete(self, text: str) -> str:
        name = parse_name(text)
        if not self._entries(name):
            name = self._only_name_of_digest(name, text)
        with self.locked():
            _, paths = self._entries(name) or (name, [])
            used = self._blobs_of(paths)
            self._trees.remove(paths)
            return self._free(used)

    def tidy(self) -> None:
        """Remove what Pannier's interrupted work left behind, and never a blob. For start-up."""
        layouts.sweep(self.cache_dir)
        self.blobs.sweep()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held while manifests change, so that no blob is removed between being checked and being named."""
        with disk.explained():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / "pannier.lock"):
                yield

    def _entries(self, name: Name) -> tuple[Name, list[str]] | None:
        """The name as the store spells it, and its files in both trees."""
        with self._catalog.reading():
            for spelled, paths in self._trees.spellings(name):
                if files := [path for path in paths if not Path(path).is_dir()]:
                    return spelled, files
        return None

    def _only_name_of_digest(self, name: Name, text: str) -> Name:
        models = self._catalog.with_digest(name)
        if not models:
            raise NotFoundError(f"model '{text}' not found")
        if len(models) > 1 or len(self.get(models[0].name).children) > 1:
            names = ", ".join(model.name for model in models)
            raise InvalidRequestError(f"{text} has several names or variants ({names}); remove it by name")
        return models[0].parsed_name

    def _put_list(self, name: Name, document: bytes, local: dict[lists.Child, bytes], replaced: list[str]) -> None:
        if not local:
            raise MissingBlobError("the manifest of the list's child is missing; try again")
        best = anchored = next(iter(local))
        self._require_blobs(local[best])
        for child in (child for child in local if child.runner == "ggml"):  # the kind that an older Ollama runs
            with suppress(MissingBlobError):
                self._require_blobs(local[child])
                anchored = child
        if anchored != best:
            self._trees.write(lists.shadow_name(best.digest), local[best], None, ())
        for child in (child for child in local if child.inline):
            self.blobs.add_bytes(local[child], MANIFEST_TYPE)
        blob = self.blobs.path(self.blobs.add_bytes(document, LIST_TYPE).digest)
        self._trees.write(name, lists.anchor(local[anchored], document, list(local.values())), blob, replaced)

    def _require_blobs(self, manifest: bytes) -> None:
        for layer in parse_manifest(manifest).blobs:
            if not self.blobs.has(layer):
                raise MissingBlobError(f"blob {layer.digest} is missing or has the wrong size; try again")

    def _blobs_of(self, paths: Iterable[str]) -> set[str] | None:
        """The digits of the blobs that these files lead to; None if one of them is not understood."""
        try:
            return {digits for path in paths for digits in references.blobs_of(Path(path), self.blobs.folder)}
        except OSError, ValueError:
            return None

    def _free(self, candidates: set[str] | None) -> str:
        """Remove those of the blobs that are known to be needed no more."""
        if candidates is None:
            return "kept the blobs of a manifest that could not be read; `pannier prune` shows which are unused"
        if not candidates:
            return ""
        found = references.survey(self.root, self.cache_dir)
        if not found.doubts and self._remove_shadows(candidates - found.named_manifests):
            found = references.survey(self.root, self.cache_dir)
        unused = [f"sha256:{digits}" for digits in candidates - found.needed]
        reason = found.doubts[0] if found.doubts else self._remove_blobs(unused)
        if not reason or not (kept := sum(self.blobs.size(digest) is not None for digest in unused)):
            return ""
        notice = f"kept {kept} blob(s) because {reason}; once that is mended, run `pannier prune`"
        log.warning("The store %s.", notice)
        return notice

    def _remove_blobs(self, digests: Iterable[str]) -> str:
        """Return why some are still there, if they are."""
        reason = ""
        for digest in digests:
            try:
                self.blobs.path(digest).unlink(missing_ok=True)
                layouts.forget(digest, self.cache_dir)
            except OSError as error:  # Windows removes no file that is open
                reason = f"the system would not remove them ({error.strerror})"
        return reason

    def _remove_shadows(self, manifests: set[str]) -> bool:
        """Remove the shadow names of those children that no list has any more, and say whether there were any."""
        places = [path for digits in manifests for path in self._trees.places(lists.shadow_name(digits))]
        shadows = [path for path in places if disk.stat(path)]
        self._trees.remove(shadows)
        return bool(shadows)
