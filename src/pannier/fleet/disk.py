"""The opt-in tier of snapshots on disk: private to the user, bounded, and trusting no file that it reads."""

import logging
import os
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from pannier.engine.ipc.protocol import Snapshot

_MAGIC = b"pannier snapshot 1\n"
_MAX_HEADER_BYTES = 64 << 20
_MAX_PENDING_WRITES = 4  # each pins a snapshot in memory

log = logging.getLogger("pannier.fleet")


class _Header(msgspec.Struct):
    kind: str
    snapshot: Snapshot
    state_crc: int


class DiskTier:
    """A file is the magic, the header's length and CRC-32, the header, and the state. One thread does all I/O."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def catalogue(self, kind: str) -> Future[list[Snapshot]]:
        return self._thread.submit(self._catalogue, kind)

    def read(self, kind: str, snapshot_id: str) -> Future[bytes]:
        return self._thread.submit(self._read, self._path(kind, snapshot_id))

    def write(self, kind: str, snapshot: Snapshot, state: memoryview) -> None:
        self._writes = [write for write in self._writes if not write.done()]
        if len(self._writes) < _MAX_PENDING_WRITES:
            self._writes.append(self._thread.submit(self._write, kind, snapshot, state))

    def remove(self, kind: str, snapshot_id: str) -> None:
        self._thread.submit(self._path(kind, snapshot_id).unlink, missing_ok=True)

    def close(self) -> None:
        self._thread.shutdown()

    def _path(self, kind: str, snapshot_id: str) -> Path:
        return self._folder / f"{kind}-{snapshot_id}.snapshot"

    def _catalogue(self, kind: str) -> list[Snapshot]:
        found = []
        for path in self._folder.glob(f"{kind}-*.snapshot"):
            with suppress(OSError, ValueError), path.open("rb") as file:
                found.append(self._header(path, file).snapshot)
        return found

    def _read(self, path: Path) -> bytes:
        with suppress(OSError, ValueError), path.open("rb") as file:
            header, state = self._header(path, file), file.read()
            if zlib.crc32(state) == header.state_crc:
                path.touch()
                return state
        with suppress(OSError):
            path.unlink()
        return b""

    def _header(self, path: Path, file: BinaryIO) -> _Header:
        magic, length, crc = file.read(len(_MAGIC)), int.from_bytes(file.read(4)), int.from_bytes(file.read(4))
        data = file.read(min(length, _MAX_HEADER_BYTES))
        if magic == _MAGIC and zlib.crc32(data) == crc:
            header = msgspec.msgpack.decode(data, type=_Header)
            if path == self._path(header.kind, header.snapshot.id):
                return header
        raise ValueError("damaged, or another model's")

    def _write(self, kind: str, snapshot: Snapshot, state: memoryview) -> None:
        header = msgspec.msgpack.encode(_Header(kind, snapshot, zlib.crc32(state)))
        parts = _MAGIC, len(header).to_bytes(4), zlib.crc32(header).to_bytes(4), header, state
        size = sum(map(len, parts))
        if size > self._limit_bytes:
            return
        path = self._path(kind, snapshot.id)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            self._prune(self._limit_bytes - size)
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(parts)
        except OSError as error:
            log.warning("A snapshot could not be written to disk: %s.", error.strerror)
            path.unlink(missing_ok=True)

    def _prune(self, limit_bytes: int) -> None:
        files = [(path.stat(), path) for path in self._folder.glob("*.snapshot")]
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
            limit_bytes -= stat.st_size
            if limit_bytes < 0:
                path.unlink(missing_ok=True)
