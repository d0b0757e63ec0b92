"""Downloads in parallel ranges that survive stalls, cuts, corruption and restarts, and are shared between processes.

A download lives in a staging folder as a sparse file, with a `.parts` file that says how far each part got. That note
need not be durable or even true: nothing leaves the folder before its SHA-256 is checked.
"""

import hashlib
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgspec
from filelock import Timeout

from pannier.errors import PannierError
from pannier.store import disk, staging
from pannier.store.blobs import Blobs, hash_file
from pannier.store.progress import INTERVAL_S, Progress, Report
from pannier.store.remote.web import Site, TransientError, refusal

MAX_CONNECTIONS = 16
MAX_DOWNLOADS = 3  # of a file whose digest keeps coming out wrong


@dataclass(frozen=True, slots=True)
class Remote:
    """A file on a site."""

    site: Site
    url: str
    size: int
    digest: str | None  # "sha256:...", where the site gives one
    version: str | None = None  # changes when the file does

    @property
    def key(self) -> str:
        return self.digest[7:] if self.digest else hashlib.sha256(self.url.encode()).hexdigest()

    def progress(self, completed: int) -> Progress:
        return Progress(f"pulling {self.key[:12]}", f"sha256:{self.key}", self.size, completed)

    def read(self, offset: int, length: int) -> bytes:
        return self.site.policy.retrying(lambda: b"".join(self.chunks(offset, offset + length))) if length else b""

    def chunks(self, start: int, end: int, *, only_ranges: bool = False) -> Iterator[bytes]:
        with self.site.request("GET", self.url, {"Range": f"bytes={start}-{end - 1}"}, storage=True) as response:
            position = self._first_byte(response)
            if position > start or (only_ranges and position < start):
                raise _NoRangesError(f"{response.url.host} sent other bytes than were asked for")
            for chunk in response.iter_raw():
                yield chunk[max(start - position, 0) : end - position]
                position += len(chunk)
                if position >= end:
                    return
        raise TransientError(f"{response.url.host} stopped at byte {position} of {self.size}")

    def _first_byte(self, response: httpx.Response) -> int:
        if response.status_code not in (200, 206):
            # A storage host's address expires; asking the site again gives a new one.
            raise (PannierError if self.site.owns(response.url) else TransientError)(refusal(response))
        stated = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d+|\*)", response.headers.get("content-range", ""))
        first, size = stated.groups() if stated else (0, response.headers.get("content-length", "*"))
        if size not in ("*", str(self.size)):
            raise PannierError(f"{response.url.host} has {size:.20} bytes for a file that it lists with {self.size}")
        return int(first)


class _NoRangesError(PannierError):
    pass


class _Part(msgspec.Struct, array_like=True):
    position: int
    end: int


@contextmanager
def claimed(blobs: Blobs, key: str, remotes: Sequence[Remote], report: Report) -> Iterator[Path]:
    """The staging folder of a download, kept if the work fails. While another pull has it, report its progress."""
    folder = folder_for(blobs, key)
    lock = staging.lock(folder)
    while True:
        try:
            lock.acquire(timeout=4 * INTERVAL_S)
            break
        except Timeout:
            for remote in remotes:
                if completed := remote.size - missing_bytes(remote, folder):
                    report(remote.progress(completed))
    try:
        folder.mkdir(exist_ok=True)
        yield folder
        staging.discard(folder)
    finally:
        lock.release()


def folder_for(blobs: Blobs, key: str) -> Path:
    return blobs.staging / (staging.DOWNLOAD + key)


def missing_bytes(remote: Remote, folder: Path) -> int:
    return _left(_saved_parts(remote, folder / remote.key))


def download(remote: Remote, folder: Path, report: Report) -> Path:
    """Fetch what is missing of a file into a claimed folder, and verify it."""
    path = folder / remote.key
    for _ in range(MAX_DOWNLOADS):
        parts = _saved_parts(remote, path)
        disk.require_space(folder, _left(parts))
        _save_parts(path, parts)
        disk.resize_sparsely(path, remote.size)
        try:
            _fetch(remote, path, parts, report)
        except _NoRangesError:
            _fetch(remote, path, [_Part(min(part.position for part in parts if _left([part])), remote.size)], report)
        if remote.digest in (None, found := hash_file(path)):
            return path
        path.unlink()
    raise PannierError(
        f"digest mismatch: {MAX_DOWNLOADS} downloads of {remote.digest} gave other bytes, the last {found}; "
        f"the file on {remote.site.url.host} is damaged, or a proxy changes it"
    )


def _fetch(remote: Remote, path: Path, parts: list[_Part], report: Report) -> None:
    stop = threading.Event()

    def attempt(part: _Part) -> None:
        if part.position == part.end or stop.is_set():
            return
        with path.open("r+b") as file:
            file.seek(part.position)
            for chunk in remote.chunks(part.position, part.end, only_ranges=len(parts) > 1):
                file.write(chunk)
                file.flush()
                part.position += len(chunk)
                if stop.is_set():
                    return

    def complete(part: _Part) -> None:
        remote.site.policy.retrying(lambda: attempt(part), lambda: part.position)

    with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
        pending, save_at = {pool.submit(complete, part) for part in parts}, 0.0
        try:
            while pending:
                done, pending = wait(pending, INTERVAL_S, FIRST_EXCEPTION)
                if done or time.monotonic() >= save_at:
                    save_at = time.monotonic() + 4 * INTERVAL_S
                    _save_parts(path, parts)
                report(remote.progress(remote.size - _left(parts)))
                for future in done:
                    future.result()
        finally:
            stop.set()


def _left(parts: list[_Part]) -> int:
    return sum(part.end - part.position for part in parts)


def _saved_parts(remote: Remote, path: Path) -> list[_Part]:
    try:
        parts = msgspec.json.decode(path.with_suffix(".parts").read_bytes(), type=list[_Part])
        if path.stat().st_size == remote.size and all(0 <= part.position <= part.end <= remote.size for part in parts):
            return parts
    except OSError, msgspec.DecodeError:
        pass
    return [_Part(start, end) for start, end in remote.site.policy.parts(remote.size)]


def _save_parts(path: Path, parts: list[_Part]) -> None:
    path.with_suffix(".new").write_bytes(msgspec.json.encode(parts))
    with suppress(PermissionError):  # on Windows, while another pull reads the note
        path.with_suffix(".new").replace(path.with_suffix(".parts"))
