"""The disk's errors in words that a client may see, and writing so that a crash leaves nothing half done."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pannier.errors import BusyError, PannierError
from pannier.units import format_size

_MORE_ROOM = "free some space or point OLLAMA_MODELS at a larger disk"
_REMEDIES = {
    errno.ENOSPC: _MORE_ROOM,
    errno.EDQUOT: _MORE_ROOM,
    errno.EFBIG: "point OLLAMA_MODELS at a file system that takes larger files",
    errno.ENOENT: "a blob is missing or was deleted meanwhile; try again, or pull the model that it belongs to",
}
_MORE_FILES = "try again, and if it lasts, raise the server's limit of open files or close idle connections"
_CHECK_DISK = "try again, and if it lasts, check the disk or network drive that holds it"
# The errors that may be gone at the next attempt.
_PASSING = {
    errno.EMFILE: _MORE_FILES,
    errno.ENFILE: _MORE_FILES,
    errno.ENOMEM: "try again when the machine has more free memory",
    **dict.fromkeys((errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN), _CHECK_DISK),
}
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_SET_SPARSE = 0x900C4  # Windows' FSCTL_SET_SPARSE
_WINDOWS_INVALID_NAME = 123  # of a path with a colon in it


class DiskError(PannierError):
    """The store could not be read or changed."""


def is_absent(error: OSError) -> bool:
    """Whether the error says that there is no such file. Any other says nothing about that."""
    return error.errno in _ABSENT or getattr(error, "winerror", None) == _WINDOWS_INVALID_NAME


def is_passing(error: OSError) -> bool:
    return error.errno in _PASSING


def stat(path: Path | str, *, follow_links: bool = True) -> os.stat_result | None:
    """None if there is no such file. Unlike `Path.exists`, it raises if that cannot be told."""
    try:
        return os.stat(path, follow_symlinks=follow_links)  # noqa: PTH116 (faster)
    except OSError as error:
        if is_absent(error):
            return None
        raise


def failure(action: str, error: OSError, remedy: str) -> PannierError:
    """The system's error without its path. `remedy` is for an error that another attempt will not cure."""
    kind = BusyError if is_passing(error) else DiskError
    return kind(f"cannot {action}: {error.strerror or 'it failed'}; {_PASSING.get(error.errno or 0, remedy)}")


def read_failure(what: str, error: OSError) -> PannierError:
    return failure(f"read {what}", error, "check that the server's user may read everything in OLLAMA_MODELS")


@contextmanager
def readable(what: str) -> Iterator[None]:
    """Explain the system's errors while `what` is read."""
    try:
        yield
    except OSError as error:
        raise read_failure(what, error) from error


@contextmanager
def explained() -> Iterator[None]:
    """Explain the system's errors while the store is changed."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "check that the server's user may write to OLLAMA_MODELS")
        raise failure("write to the model store", error, remedy) from error


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise DiskError(
            f"this needs {format_size(needed_bytes)} of disk but the model store has {format_size(free_bytes)} free; "
            + _MORE_ROOM
        )


def resize_sparsely(path: Path, size: int) -> None:
    """Make the file if need be, and give it this size without writing anything."""
    with path.open("ab") as file:
        if sys.platform == "win32":
            import ctypes
            import msvcrt

            # `truncate` would write zeros up to the size, and so would the first write far into a plain file.
            kernel, handle = ctypes.windll.kernel32, ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            kernel.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(ctypes.c_ulong()), None)
            file.seek(size)
            if not kernel.SetEndOfFile(handle):
                raise ctypes.WinError()
        else:
            file.truncate(size)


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
