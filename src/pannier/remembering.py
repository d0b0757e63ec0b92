"""Keeping what is only slow to make again."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def save_in_one(paths: Iterable[Path], data: bytes) -> bool:
    """At the first of them where it can be written."""
    return any(save(path, data) for path in paths)


def save(path: Path, data: bytes) -> bool:
    """Whether it could be written. A reader never finds half of it."""
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
            return True
        finally:
            partial.unlink(missing_ok=True)
    return False
