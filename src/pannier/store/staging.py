"""Folders that a living process works in. Each has a lock, so that what a dead process left can be told and removed."""

import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

RESUMABLE_S = 7 * 24 * 3600
# How the folders' names start.
SCRATCH = "scratch-"
DOWNLOAD = "pull-"
HELD = "held-"


@contextmanager
def scratch(parent: Path, prefix: str = SCRATCH) -> Iterator[Path]:
    """An empty folder that is gone afterwards, or at the next sweep if the process dies."""
    folder = parent / (prefix + secrets.token_hex(8))
    with lock(folder):
        try:
            folder.mkdir()
            yield folder
        finally:
            discard(folder)


def lock(folder: Path) -> FileLock:
    """The lock that whoever works in a folder holds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(_lock_path(folder), thread_local=False)


def discard(folder: Path) -> None:
    """Remove a folder whose lock the caller holds."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        _lock_path(folder).unlink()


def folders(parent: Path) -> list[Path]:
    """Also those of which only the lock is left."""
    return sorted({path.with_suffix("") for path in parent.glob("*") if not path.name.startswith(".")})


def sweep(parent: Path) -> None:
    """Remove what dead processes left, but for downloads that are young enough to be resumed."""
    with suppress(OSError):
        for folder in folders(parent):
            with suppress(OSError), lock(folder).acquire(blocking=False):  # filelock's Timeout is an OSError
                has_download = folder.name.startswith(DOWNLOAD) and any(folder.glob("*"))
                if not has_download or time.time() - folder.stat().st_mtime > RESUMABLE_S:
                    discard(folder)


def _lock_path(folder: Path) -> Path:
    return folder.with_name(folder.name + ".lock")
