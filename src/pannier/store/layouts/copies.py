"""The adapted copies in the cache folder: one sub-folder per blob, named like the blob."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pannier.store import disk, staging
from pannier.store.header import Header, read_range
from pannier.store.layouts import rules, writing
from pannier.store.layouts.rules import Makers
from pannier.store.manifest import digest_hex
from pannier.units import format_size

log = logging.getLogger(__name__)

# Given a copy and a name for it, returns the path to use: a link that outlives the copy's removal, or the copy's own.
Keep = Callable[[Path, str], Path]

_PARTIAL = "partial"
_REMEDY = "free some space or point PANNIER_CACHE at a writable folder on a larger disk"


class Original(NamedTuple):
    """A GGUF in the store: a model's weights, or its projector."""

    model_name: str
    shards: Sequence[Path]
    header: Header


def provide(original: Original, makers: Makers, cache_dir: Path, keep: Keep) -> dict[str, Path]:
    """Return the copy of each part of the original, writing those that are not there."""
    if not makers:
        return {}
    folder = _root(cache_dir) / original.shards[0].name
    with _explained(original.model_name), rules.expected(original.header, original.model_name):
        version = _version(original.shards)
        paths = {part: folder / f"{part}-{version}.gguf" for part in makers}
        found = _kept(paths, keep)
        if len(found) < len(paths):
            with _lock(cache_dir):
                found = _kept(paths, keep) | found  # another writer may have been first
                for stale in list(folder.glob("*")):
                    if not stale.name.endswith(f"-{version}.gguf"):
                        stale.unlink(missing_ok=True)
                missing = {part: make for part, make in makers.items() if part not in found}
                found |= _make(original, missing, paths, _root(cache_dir), keep) if missing else {}
    return found


def held_folder(cache_dir: Path) -> Path:
    """Where the links to copies in use are."""
    return cache_dir / "held"


def forget(blob_digest: str, cache_dir: Path) -> None:
    """Remove the copies of a blob."""
    shutil.rmtree(_root(cache_dir) / f"sha256-{digest_hex(blob_digest)}", ignore_errors=True)


def folders(cache_dir: Path) -> list[Path]:
    """Each is named like its blob."""
    return sorted(_root(cache_dir).glob("sha256-" + "[0-9a-f]" * 64))


def sweep(cache_dir: Path) -> None:
    """Remove what a killed server left."""
    with suppress(OSError):  # filelock's Timeout is one too
        staging.sweep(held_folder(cache_dir))
        if (_root(cache_dir) / _PARTIAL).exists():
            with _lock(cache_dir).acquire(blocking=False):
                (_root(cache_dir) / _PARTIAL).unlink()


def _version(shards: Sequence[Path]) -> str:
    """The blobs' times are in it because a pull replaces a damaged blob, and a copy of that must not survive."""
    version = f"{rules.REVISION}-{max(path.stat().st_mtime_ns for path in shards)}"
    # Two models can share a first shard, which may hold nothing but metadata.
    others = "".join(path.name for path in shards[1:])
    return f"{version}-{hashlib.sha256(others.encode()).hexdigest()[:16]}" if others else version


def _kept(paths: Mapping[str, Path], keep: Keep) -> dict[str, Path]:
    found = {}
    for part, path in paths.items():
        with suppress(FileNotFoundError):
            path.stat()
            found[part] = keep(path, _full_name(path))
    return found


def _make(original: Original, makers: Makers, paths: Mapping[str, Path], root: Path, keep: Keep) -> dict[str, Path]:
    """Write each part outside the blob's folder, which goes if the model is removed meanwhile."""
    name, shards, header = original
    rewrites = {part: make(header) for part, make in makers.items()}
    heads = {part: writing.encode(rewrite, partial(read_range, shards[0])) for part, rewrite in rewrites.items()}
    (root / _PARTIAL).unlink(missing_ok=True)
    needed_bytes, free_bytes = sum(size for _, size in heads.values()), shutil.disk_usage(root).free
    if needed_bytes > free_bytes:
        raise disk.DiskError(
            f"model '{name}' is in Ollama's own layout and needs a copy of {format_size(needed_bytes)}, "
            f"but the cache folder has {format_size(free_bytes)} free; {_REMEDY}"
        )
    log.info("Adapting %s from Ollama's layout, once: %s in the cache folder.", name, format_size(needed_bytes))
    made = {}
    try:
        for part, rewrite in rewrites.items():
            writing.write(rewrite, heads[part][0], shards, root / _PARTIAL)
            made[part] = _publish(root / _PARTIAL, paths[part], keep)
    finally:
        (root / _PARTIAL).unlink(missing_ok=True)
    return made


def _publish(written: Path, path: Path, keep: Keep) -> Path:
    kept = keep(written, _full_name(path))
    if kept == written:
        disk.publish(written, path)
        return path
    with suppress(FileNotFoundError):  # the model is being removed, and the link is all that is needed
        disk.publish(written, path)
    return kept


def _full_name(path: Path) -> str:
    return f"{path.parent.name}-{path.name}"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk.failure(f"write a copy of model '{name}'", error, _REMEDY) from error


def _lock(cache_dir: Path) -> FileLock:
    """One for all blobs, so that two writers never count on the same free space."""
    _root(cache_dir).mkdir(parents=True, exist_ok=True)
    return FileLock(_root(cache_dir) / "lock")


def _root(cache_dir: Path) -> Path:
    return cache_dir / "layouts"
