"""The installed engines: a folder each, a file that names the selected one, and a lock per process that runs one."""

import atexit
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pannier import llama_build
from pannier.errors import NotFoundError, PannierError
from pannier.store import disk

_RUNNING = ".running"


def names() -> list[str]:
    folders = llama_build.engines_folder().glob("[!.]*")
    return sorted(folder.name for folder in folders if folder.is_dir())


def folder(name: str) -> Path:
    if name not in (installed := names()):
        remedy = f"choose one of {', '.join(installed)}" if installed else "run `pannier engine install`"
        raise NotFoundError(f"no engine named {name!r} is installed; {remedy}")
    return llama_build.engines_folder() / name


def hold(engine: Path) -> None:
    """Keep an installed engine from being removed for as long as this process lives."""
    if engine.parent != llama_build.engines_folder():
        return
    lock = FileLock(engine.parent / _RUNNING / f"{engine.name}@{os.getpid()}")
    with suppress(OSError):  # in a folder that this user cannot write to, or held already
        lock.acquire(blocking=False)
        atexit.register(_let_go, lock)


def holders(name: str) -> list[int]:
    """The ids of the processes that run the engine."""
    living = []
    for path in (llama_build.engines_folder() / _RUNNING).glob(f"{name}@*"):
        lock = FileLock(path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            living.append(int(path.name.rpartition("@")[2]))
        else:
            _let_go(lock)
    return sorted(living)


def _let_go(lock: FileLock) -> None:
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


# The rest change the folder. They need its lock, and the scratch folder that comes with that.


def add(name: str, libraries: Path, scratch: Path) -> None:
    """Move a tested engine into place. It replaces a damaged one of the same name."""
    for path in libraries.iterdir():
        if path.is_file() and not path.is_symlink():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    if name in names():
        remove(name, scratch)
    libraries.rename(llama_build.engines_folder() / name)


def select(name: str, scratch: Path) -> None:
    (scratch / "selection").write_text(folder(name).name + "\n")
    disk.publish(scratch / "selection", llama_build.selection_file())


def remove(name: str, scratch: Path) -> None:
    engine = folder(name)
    if living := holders(name):
        raise PannierError(f"{name} is being run by process {', '.join(map(str, living))}; stop that first")
    engine.rename(scratch / f"removed-{name}")
