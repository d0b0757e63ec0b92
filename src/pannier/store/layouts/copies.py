"""The adapted copies in the cache folder: one sub-folder per blob, named like the blob."""

import logging
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from pannier.store import disk
from pannier.store.header import Header, read_range
from pannier.store.layouts import rules, writing
from pannier.store.layouts.draft import Draft
from pannier.store.manifest import digest_hex
from pannier.store.model import StoredModel
from pannier.units import format_size

log = logging.getLogger(__name__)

_PARTIAL = "partial"
_REMEDY = "free some space or point PANNIER_CACHE at a writable folder on a larger disk"


def provide(model: StoredModel, makers: Mapping[str, Callable[[Header], Draft]], cache_dir: Path) -> dict[str, Path]:
    """Return the copy of each part of the model's weights, writing those that are not there."""
    folder = _root(cache_dir) / model.weights.name
    with _explained(model):
        # The blob's time is in the name because a pull replaces a damaged blob, and a copy of that must not survive.
        version = f"{rules.REVISION}-{model.weights.stat().st_mtime_ns}"
        paths = {part: folder / f"{part}-{version}.gguf" for part in makers}
        if not all(path.exists() for path in paths.values()):
            with _lock(cache_dir):
                folder.mkdir(exist_ok=True)
                for stale in folder.iterdir():
                    if not stale.name.endswith(f"-{version}.gguf"):
                        stale.unlink()
                _make(model, {path: makers[part] for part, path in paths.items() if not path.exists()}, folder)
    return paths


def forget(blob_digest: str, cache_dir: Path) -> None:
    """Remove the copies of a blob. It takes no lock: a copy still being written loses its folder and fails."""
    shutil.rmtree(_root(cache_dir) / f"sha256-{digest_hex(blob_digest)}", ignore_errors=True)


def sweep(blobs_folder: Path, cache_dir: Path) -> None:
    """Remove copies of blobs that another program deleted, and what a killed writer left. For start-up."""
    if not _root(cache_dir).is_dir():
        return
    with suppress(OSError), _lock(cache_dir).acquire(blocking=False):  # filelock's Timeout is an OSError
        for folder in _root(cache_dir).glob("sha256-*"):
            (folder / _PARTIAL).unlink(missing_ok=True)
            if not (blobs_folder / folder.name).exists():
                shutil.rmtree(folder)


def _make(model: StoredModel, makers: Mapping[Path, Callable[[Header], Draft]], folder: Path) -> None:
    if not makers:
        return  # another writer was first
    drafts = {path: make(model.header) for path, make in makers.items()}
    heads = {path: writing.encode(draft, partial(read_range, model.weights)) for path, draft in drafts.items()}
    needed_bytes, free_bytes = sum(size for _, size in heads.values()), shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise disk.DiskError(
            f"model '{model.name}' is in Ollama's own layout and needs a copy of {format_size(needed_bytes)}, "
            f"but the cache folder has {format_size(free_bytes)} free; {_REMEDY}"
        )
    log.info("Adapting %s from Ollama's layout, once: %s in the cache folder.", model.name, format_size(needed_bytes))
    try:
        for path, draft in drafts.items():
            writing.write(draft, heads[path][0], model.weights, folder / _PARTIAL)
            disk.publish(folder / _PARTIAL, path)
    finally:
        (folder / _PARTIAL).unlink(missing_ok=True)


@contextmanager
def _explained(model: StoredModel) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk.DiskError(f"cannot write a copy of model '{model.name}': {error.strerror}; {_REMEDY}") from error
    except (LookupError, TypeError, ValueError, ZeroDivisionError, struct.error) as error:
        log.warning("The layout of %s is not as its rule expects: %r.", model.name, error)
        raise rules.refusal(model.name, model.header.architecture) from error


def _lock(cache_dir: Path) -> FileLock:
    """One for all blobs, so that two writers never count on the same free space."""
    _root(cache_dir).mkdir(parents=True, exist_ok=True)
    return FileLock(_root(cache_dir) / "lock")


def _root(cache_dir: Path) -> Path:
    return cache_dir / "layouts"
