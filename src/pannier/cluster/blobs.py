"""A node's copies of the front's blobs. They lie in its cache, so its own store is never changed."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pannier.cluster import messages
from pannier.engine.ipc.protocol import Refused
from pannier.errors import NotFoundError, RunnerError
from pannier.fleet.tasks import log
from pannier.store import disk, layouts
from pannier.store.blobs import Blobs
from pannier.store.manifest import Layer, Manifest, digest_hex
from pannier.store.store import Store
from pannier.units import format_size

PIECE_BYTES = 4 << 20  # other orders wait behind a piece


def read_piece(blobs: Blobs, wanted: messages.ReadBlob) -> messages.BlobPiece:
    """The front's part. It blocks."""
    try:
        with blobs.path(wanted.digest).open("rb") as file:
            file.seek(wanted.offset)
            return messages.BlobPiece(wanted.id, file.read(wanted.size))
    except OSError as error:
        gone = NotFoundError(f"blob {wanted.digest[:19]} not found at the front; pull or create its model again")
        failure = gone if disk.is_absent(error) else disk.read_failure(f"blob {wanted.digest[:19]}", error)
        return messages.BlobPiece(wanted.id, Refused.of(wanted.id, failure))


class BlobCache:
    def __init__(self, store: Store, read: Callable[[str, int, int], Awaitable[bytes]]) -> None:
        self._store, self._read = store, read
        self._copies = Blobs(store.cache_dir / "cluster-blobs")
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._users: Counter[str] = Counter()

    async def with_all_of(self, manifest: Manifest) -> Blobs:
        """A folder that has every blob. A fetch goes on if its request leaves, so the next need not start over."""
        if all(map(self._store.blobs.has, manifest.blobs)):
            return self._store.blobs
        for layer in manifest.blobs:
            if not self._copies.has(layer):
                await asyncio.shield(self._fetches.get(layer.digest) or self._start(layer))
        return self._copies

    @contextmanager
    def needing(self, manifest: Manifest) -> Iterator[None]:
        """Keeps the blobs from `keep_only`, whose list may be older than the model."""
        needed = Counter(digest_hex(layer.digest) for layer in manifest.blobs)
        self._users += needed
        try:
            yield
        finally:
            self._users -= needed

    def keep_only(self, digests: Collection[str]) -> None:
        self._copies.sweep()
        for path in self._copies.folder.glob("sha256-*"):
            if (digits := digest_hex(path.name)) not in digests and digits not in self._users:
                with suppress(OSError):
                    path.unlink()
                    layouts.forget(path.name, self._store.cache_dir)

    def cancel(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
        self._fetches.clear()

    def _start(self, layer: Layer) -> asyncio.Task[None]:
        def ended(_: object) -> None:
            if self._fetches.get(layer.digest) is fetch:
                del self._fetches[layer.digest]

        fetch = self._fetches[layer.digest] = asyncio.create_task(self._fetch(layer))
        fetch.add_done_callback(ended)
        return fetch

    async def _fetch(self, layer: Layer) -> None:
        if layer.size > PIECE_BYTES:
            log.info("Fetching blob %s (%s) from the front.", layer.digest[:19], format_size(layer.size))
        with self._copies.scratch() as folder:
            disk.require_space(folder, layer.size)
            if await self._download(layer, folder / "blob") != digest_hex(layer.digest):
                raise RunnerError(
                    f"blob {layer.digest[:19]} of the front does not match its digest; pull or create its model again"
                )
            await asyncio.to_thread(self._copies.add_file, folder / "blob", layer.media_type, layer.digest)

    async def _download(self, layer: Layer, path: Path) -> str:
        """Return the digest of what was written. One piece crosses the link while the one before is stored."""
        digest, piece = hashlib.sha256(), b""

        def store(data: bytes) -> None:
            digest.update(data)
            with path.open("ab") as file:
                file.write(data)

        for offset in range(0, layer.size, PIECE_BYTES):
            size = min(PIECE_BYTES, layer.size - offset)
            piece, _ = await asyncio.gather(self._read(layer.digest, offset, size), asyncio.to_thread(store, piece))
        await asyncio.to_thread(store, piece)
        return digest.hexdigest()
