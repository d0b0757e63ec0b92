"""One process at a time changes a folder, and does its work aside, so that a kill leaves nothing half made."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pannier.errors import PannierError
from pannier.installer.steps import Report, Step

_SCRATCH_PREFIX = ".scratch-"


@contextmanager
def locked(folder: Path, report: Report) -> Iterator[Path]:
    """Wait for the right to change the folder, and yield an empty folder inside it to work in."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        report(Step("waiting for another Pannier that is installing an engine"))
        lock.acquire()
    except OSError as error:
        raise PannierError(
            f"cannot write to {folder}: {error.strerror}; set PANNIER_DATA to a folder of your own"
        ) from None
    try:
        _sweep(folder)
        # Under a new name: a killed run's compilers may still be writing to the old one.
        yield Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=folder))
    finally:
        _sweep(folder)
        lock.release()


def _sweep(folder: Path) -> None:
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)
