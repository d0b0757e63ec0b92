"""Keeping what is only slow to make again."""

import os
from contextlib import suppress
from pathlib import Path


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
