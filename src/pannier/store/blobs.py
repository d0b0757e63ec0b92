"""Files named by their SHA-256, and the staging folders in which they are made."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pannier.store import disk
from pannier.store.manifest import Layer, digest_hex

RESUMABLE_S = 7 * 24 * 3600
_SCRATCH = "scratch-"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Inside blobs/, to be on the same disk; a sub-folder, because Ollama deletes stray files beside its blobs.
        self.staging = folder / "staging"

    def path(self, digest: str) -> Path:
        return self.folder / f"sha256-{digest_hex(digest)}"

    def has(self, layer: Layer) -> bool:
        try:
            return self.path(layer.digest).stat().st_size == layer.size
        except FileNotFoundError:
            return False

    def is_intact(self, digest: str) -> bool:
        """Whether the blob is there and has the bytes that its name promises. Reads all of it."""
        path = self.path(digest)
        return path.exists() and hash_file(path) == f"sha256:{digest_hex(digest)}"

    def add_file(self, source: Path, media_type: str, digest: str | None = None) -> Layer:
        """Move a staged file into the store. Pass `digest` only if it was computed from these very bytes."""
        layer = Layer(media_type, digest or hash_file(source), source.stat().st_size)
        disk.publish(source, self.path(layer.digest))
        return layer

    def add_bytes(self, data: bytes, media_type: str) -> Layer:
        with self.scratch() as folder:
            (folder / "blob").write_bytes(data)
            return self.add_file(folder / "blob", media_type)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the store's disk that is gone afterwards, or at the next sweep if the process dies."""
        folder = self.staging / (_SCRATCH + secrets.token_hex(8))
        with disk.explained(), self.lock(folder):
            try:
                folder.mkdir()
                yield folder
            finally:
                self.discard(folder)

    def lock(self, folder: Path) -> FileLock:
        """The lock that whoever works in a staging folder holds."""
        self.staging.mkdir(parents=True, exist_ok=True)
        return FileLock(_lock_path(folder), thread_local=False)

    def discard(self, folder: Path) -> None:
        """Remove a staging folder whose lock the caller holds."""
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            _lock_path(folder).unlink()

    def sweep(self) -> None:
        """Remove what dead processes left in staging, but for downloads that are young enough to be resumed."""
        for folder in {path.with_suffix("") for path in self.staging.glob("*")}:  # a lock may have no folder
            with suppress(Timeout, OSError), self.lock(folder).acquire(blocking=False):
                has_download = not folder.name.startswith(_SCRATCH) and any(folder.glob("*"))
                if not has_download or time.time() - folder.stat().st_mtime > RESUMABLE_S:
                    self.discard(folder)


def _lock_path(folder: Path) -> Path:
    return folder.with_name(folder.name + ".lock")
