"""The opt-in tier of snapshots on disk: private to the user, bounded, and trusting no file that it reads."""

import logging
import os
import zlib
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from pannier.engine.ipc.protocol import FileRange, Snapshot

_MAGIC = b"pannier snapshot 1\n"
_MAX_HEADER_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20
_MOST_FILES = 1024  # a load reads the header of each

log = logging.getLogger("pannier.fleet")


class _Header(msgspec.Struct):
    kind: str
    snapshot: Snapshot
    state_crc: int


class DiskTier:
    """A file is the magic, the header's length and CRC-32, the header, and the state. For one thread at a time."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def catalogue(self, kind: str) -> list[Snapshot]:
        self._files = self._list()  # another server may share the folder
        found = []
        for path, _ in self._files.values():
            if path.name.startswith(f"{kind}-"):
                with suppress(OSError, ValueError), path.open("rb") as file:
                    found.append(self._header(path, file).snapshot)
        return found

    def locate(self, snapshot_id: str) -> FileRange | None:
        """Where a runner finds the state, once that is known to be whole."""
        if snapshot_id not in self._files:
            return None
        path, _ = self._files[snapshot_id] = self._files.pop(snapshot_id)
        with suppress(OSError, ValueError), path.open("rb") as file:
            header, offset, crc = self._header(path, file), file.tell(), 0
            while block := file.read(_BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
            if crc == header.state_crc:
                path.touch()
                return FileRange(str(path), offset)
        self.remove([snapshot_id])
        return None

    def write(self, kind: str, snapshot: Snapshot, state: memoryview) -> list[str]:
        """Return the snapshots that are not on the disk afterwards: those pushed out, or this one."""
        header = msgspec.msgpack.encode(_Header(kind, snapshot, zlib.crc32(state)))
        parts = _MAGIC, len(header).to_bytes(4), zlib.crc32(header).to_bytes(4), header, state
        size, path = sum(map(len, parts)), self._path(kind, snapshot.id)
        if size > self._limit_bytes:
            return [snapshot.id]
        pruned = self._prune(self._limit_bytes - size)
        self._files[snapshot.id] = path, size
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(parts)
        except OSError as error:
            log.warning("A snapshot could not be written to disk: %s.", error.strerror)
            self.remove([snapshot.id])
            return [*pruned, snapshot.id]
        return pruned

    def remove(self, snapshot_ids: list[str]) -> None:
        for snapshot_id in snapshot_ids:
            with suppress(KeyError, OSError):
                self._files.pop(snapshot_id)[0].unlink()

    @cached_property
    def _files(self) -> dict[str, tuple[Path, int]]:
        """Path and size by id, least recently used first."""
        return self._list()

    def _list(self) -> dict[str, tuple[Path, int]]:
        found = []
        for path in self._folder.glob("*.snapshot"):
            with suppress(OSError):
                found.append((path.stat(), path))
        found.sort(key=lambda pair: pair[0].st_mtime)
        return {path.stem.rpartition("-")[2]: (path, stat.st_size) for stat, path in found}

    def _prune(self, limit_bytes: int) -> list[str]:
        excess, pruned = sum(size for _, size in self._files.values()) - limit_bytes, list[str]()
        for snapshot_id, (_, size) in self._files.items():
            if excess <= 0 and len(self._files) - len(pruned) < _MOST_FILES:
                break
            excess -= size
            pruned.append(snapshot_id)
        self.remove(pruned)
        return pruned

    def _path(self, kind: str, snapshot_id: str) -> Path:
        return self._folder / f"{kind}-{snapshot_id}.snapshot"

    def _header(self, path: Path, file: BinaryIO) -> _Header:
        magic, length, crc = file.read(len(_MAGIC)), int.from_bytes(file.read(4)), int.from_bytes(file.read(4))
        data = file.read(min(length, _MAX_HEADER_BYTES))
        if magic == _MAGIC and zlib.crc32(data) == crc:
            header = msgspec.msgpack.decode(data, type=_Header)
            if path == self._path(header.kind, header.snapshot.id):
                return header
        raise ValueError("damaged, or another model's")
