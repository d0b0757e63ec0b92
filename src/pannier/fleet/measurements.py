"""What has been measured of one model with one build of llama.cpp, kept on disk. Losing it only costs time."""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from pannier import __version__, llama_build, remembering
from pannier.planner.plan import Files
from pannier.settings import Settings

MOST_ENTRIES = 1024
MOST_MODELS = 256


def measurements_name(files: Files) -> str:
    """Changes with the files, with the build and with Pannier."""
    stats = (Path(path).stat() for path in (files.weights, files.projector, *files.adapters) if path)
    contents = files.identity or (files, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
    build = llama_build.fingerprint(), Settings.from_env().kernels  # the kernels change which weights are repacked
    return hashlib.sha256(repr((__version__, build, contents)).encode()).hexdigest()[:32]


class MeasurementCache:
    """Values by key, the oldest forgotten first. Threads may share one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._changed = False
        self._entries: dict[str, bytes] = {}
        with suppress(OSError, ValueError):
            checksum, _, body = path.read_bytes().partition(b"\n")
            if checksum == _checksum(body):
                self._entries = msgspec.msgpack.decode(body, type=dict[str, bytes])

    def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def put(self, key: str, value: bytes) -> None:
        with self._lock:
            self._entries[key] = value
            self._changed = True
            if len(self._entries) > MOST_ENTRIES:
                del self._entries[next(iter(self._entries))]

    def save(self) -> None:
        with self._lock, suppress(OSError):
            if not self._changed:
                return
            self._changed = False
            body = msgspec.msgpack.encode(self._entries)
            remembering.save(self._path, _checksum(body) + b"\n" + body)
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-MOST_MODELS]:
                old.unlink()


def _checksum(body: bytes) -> bytes:
    """A damaged figure would be believed, and a model admitted on it."""
    return hashlib.sha256(body).hexdigest().encode()
