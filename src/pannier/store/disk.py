"""Writing so that a crash, a full disk or a second writer leaves nothing half done."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pannier.errors import PannierError
from pannier.units import format_size

_MORE_ROOM = "free some space or point OLLAMA_MODELS at a larger disk"
_REMEDIES = {
    errno.ENOSPC: _MORE_ROOM,
    errno.EDQUOT: _MORE_ROOM,
    errno.EFBIG: "point OLLAMA_MODELS at a file system that takes larger files",
    errno.ENOENT: "a blob is missing or was deleted meanwhile; try again, or pull the model that it belongs to",
}


class DiskError(PannierError):
    """The store could not be changed."""


@contextmanager
def explained() -> Iterator[None]:
    """Turn the system's errors, which name paths, into errors that a client may see."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "check that the server's user may write to OLLAMA_MODELS")
        raise DiskError(f"cannot write to the model store: {error.strerror or 'write failed'}; {remedy}") from error


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise DiskError(
            f"this needs {format_size(needed_bytes)} of disk but the model store has {format_size(free_bytes)} free; "
            + _MORE_ROOM
        )


def publish(source: Path, target: Path) -> None:
    """Give a finished file its real name. Readers trust that name, so the bytes reach the disk first."""
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
