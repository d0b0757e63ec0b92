"""Finds what takes up disk and serves no model, and removes it when told to."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from filelock import Timeout
from msgspec import Struct, structs

from pannier.store import disk, layouts, references, staging
from pannier.store.store import Store

GRACE_S = 3600  # an upload has this long to be used by a create

_BLOB = re.compile(r"sha256-([0-9a-f]{64})(-partial(?:-\d+)?)?")


class Unused(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    size: int
    kept: str = ""  # why it is not removed


def prune(store: Store, *, remove: bool) -> list[Unused]:
    """What is unused. With `remove`, all of it is gone afterwards but what has a reason to be kept."""
    with disk.readable("the model store"):
        has_blobs = disk.stat(store.blobs.folder) is not None
        with store.locked() if remove and has_blobs else nullcontext():
            found = references.survey(store.root, store.cache_dir) if has_blobs else references.References()
            unfinished, is_busy = _staging(store.blobs.staging, remove)
            links, _ = _staging(layouts.held_folder(store.cache_dir), remove)
            blobs = [_removed(path, each) if remove else each for path, each in _blobs(store, found, is_busy)]
            going = {each.name for each in blobs if not each.kept}
            copies = [_removed(path, each) if remove else each for path, each in _copies(store, going)]
    return [*blobs, *unfinished, *links, *copies]


def reason_to_keep(doubts: list[str], is_busy: bool, age_s: float) -> str:
    """Why a blob that no known manifest names may still be needed; "" if it cannot be."""
    if doubts:
        return doubts[0]
    if is_busy:
        return "an upload, create or pull is running and may need it"
    return "it is under an hour old, so a create or pull may be about to use it" if age_s < GRACE_S else ""


def _blobs(store: Store, found: references.References, is_busy: bool) -> Iterator[tuple[Path, Unused]]:
    unused = [
        (path, bool(match[2]), stat)
        for path in (sorted(store.blobs.folder.iterdir()) if disk.stat(store.blobs.folder) else ())
        if (match := _BLOB.fullmatch(path.name))
        and (match[2] or match[1] not in found.needed)
        and (stat := disk.stat(path, follow_links=False))
    ]
    now = time.time()
    # Ollama takes no lock. It names no blob of a pull before the last is complete.
    is_busy |= any(is_partial and now - stat.st_mtime < GRACE_S for _, is_partial, stat in unused)
    doubts = found.doubts or ([] if found.has_tree else ["the store has no folder of manifests"])
    for path, is_partial, stat in unused:
        kept = reason_to_keep(doubts, is_busy, now - stat.st_mtime)
        yield path, Unused("unfinished download" if is_partial else "blob", path.name, _size(path), kept)


def _staging(parent: Path, remove: bool) -> tuple[list[Unused], bool]:
    """The folders that no process works in, and whether any process is transferring or making a model."""
    unused, is_busy = [], False
    for folder in staging.folders(parent):
        kind = "unfinished download" if folder.name.startswith(staging.DOWNLOAD) else "leftover"
        try:
            with staging.lock(folder).acquire(blocking=False):
                unused.append(Unused(kind, folder.name, _size(folder)))
                if remove or not folder.exists():
                    staging.discard(folder)
        except Timeout:
            is_busy |= not folder.name.startswith(staging.HELD)
        except OSError as error:
            is_busy = True
            unused.append(Unused(kind, folder.name, _size(folder), f"it cannot be locked ({error.strerror})"))
    return [each for each in unused if each.size or each.kept], is_busy


def _copies(store: Store, going: set[str]) -> Iterator[tuple[Path, Unused]]:
    for folder in layouts.folders(store.cache_dir):
        if folder.name in going or store.blobs.size(folder.name) is None:
            yield folder, Unused("adapted copy", folder.name, _size(folder))


def _removed(path: Path, unused: Unused) -> Unused:
    try:
        if not unused.kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    except OSError as error:
        return structs.replace(unused, kept=f"it cannot be removed ({error.strerror})")
    return unused


def _size(path: Path) -> int:
    """What a file or a folder takes on disk, which for an unfinished download is less than its length."""
    total = 0
    for file in path.rglob("*") if path.is_dir() else (path,):
        with suppress(FileNotFoundError):
            stat = file.lstat()
            total += 0 if file.is_dir() else min(stat.st_size, getattr(stat, "st_blocks", stat.st_size) * 512)
    return total
