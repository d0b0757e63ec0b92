"""Files named by their SHA-256."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pannier.store import disk, staging
from pannier.store.manifest import Layer, digest_hex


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

    def size(self, digest: str) -> int | None:
        """None if the blob is not there."""
        with disk.readable("the store's blobs"):
            found = disk.stat(self.path(digest))
        return found.st_size if found else None

    def has(self, layer: Layer) -> bool:
        return self.size(layer.digest) == layer.size

    def is_intact(self, digest: str) -> bool:
        """Whether the blob is there and has the bytes that its name promises. Reads all of it."""
        with disk.readable(f"blob {digest[:19]}"):
            return self.size(digest) is not None and hash_file(self.path(digest)) == f"sha256:{digest_hex(digest)}"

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
        with disk.explained(), staging.scratch(self.staging) as folder:
            yield folder

    def sweep(self) -> None:
        staging.sweep(self.staging)
