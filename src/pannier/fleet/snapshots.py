"""Holds saved prefixes in shared memory, where they outlive unloading and crashes. The ledger says which stay."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec import msgpack

from pannier import llama_build
from pannier.devices import host
from pannier.engine.ipc import shared_memory
from pannier.engine.ipc.protocol import Address, FileRange, Saved, Snapshot
from pannier.engine.ipc.shared_memory import Segment
from pannier.fleet.disk import DiskTier
from pannier.fleet.policy import events
from pannier.fleet.policy.state import Key
from pannier.fleet.tasks import Tasks
from pannier.planner.plan import ContextShape, Files
from pannier.settings import Settings

_DEFAULT_LIMIT_BYTES = 8 << 30


def snapshot_kind(files: Files, shape: ContextShape) -> str:
    """Names all that a saved state depends on. It restores across pool sizes, slot counts and placements."""
    parts = files.identity, shape.cache_type, shape.flash_attention, llama_build.fingerprint()
    return hashlib.sha256(msgpack.encode(parts)).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class _Held:
    key: Key
    kind: str
    snapshot: Snapshot
    segment: Segment


class Snapshots:
    """The server never reads a snapshot's bytes, but to write them to the disk tier."""

    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        tell: Callable[[events.Event], None],
        on_gone: Callable[[list[str]], None],
    ) -> None:
        chosen, disk_bytes = settings.snapshot_memory_bytes, settings.snapshot_disk_bytes
        self.limit_bytes = min(_DEFAULT_LIMIT_BYTES, host.probe().total_bytes // 4) if chosen is None else chosen
        self.largest_bytes = max(self.limit_bytes, disk_bytes)
        self._ram_bytes = settings.ram_bytes
        self._tasks, self._tell, self._on_gone = tasks, tell, on_gone
        self._held: dict[str, _Held] = {}  # oldest first
        self._disk = DiskTier(settings.cache_dir / "snapshots", disk_bytes) if disk_bytes else None
        self._on_disk: set[str] = set()
        self._thread = ThreadPoolExecutor(1)  # in order, so that no segment is closed before it is written

    def latest_tokens(self, key: Key) -> int:
        """The length of the conversation that is likeliest to go on."""
        return next((len(held.snapshot.tokens) for held in reversed(self._held.values()) if held.key == key), 0)

    async def catalogue(self, kind: str) -> list[Snapshot]:
        on_disk = await self._in_thread(self._disk.catalogue, kind) if self._disk else []
        self._on_disk.update(snapshot.id for snapshot in on_disk)
        in_memory = [held.snapshot for held in self._held.values() if held.kind == kind]
        return in_memory + [snapshot for snapshot in on_disk if snapshot.id not in self._held]

    def take(self, key: Key, kind: str, saved: Saved, done: Callable[[], None]) -> None:
        """Until `done` is called, the snapshot counts against its runner's loan too."""
        snapshot = saved.snapshot
        try:
            held = _Held(key, kind, snapshot, shared_memory.attach(saved.address, as_owner=True))
        except OSError:
            self._on_gone([snapshot.id])
            done()
            return
        self.discard(saved.replaces)
        self._held[snapshot.id] = held
        if disk := self._disk:
            self._on_disk.add(snapshot.id)
            writing = self._in_thread(lambda: disk.write(kind, snapshot, held.segment.view()))
            self._tasks.start(self._after_writing(writing, done), lambda _: done())
        now = host.probe(self._ram_bytes, sum(each.segment.address.size for each in self._held.values()))
        self._tell(events.SnapshotSaved(key, snapshot.id, saved.address.size, now))
        if not disk:
            done()

    async def locate(self, snapshot_id: str) -> Address | FileRange | None:
        if held := self._held.get(snapshot_id):
            self._tell(events.SnapshotUsed(snapshot_id))
            return held.segment.address
        return await self._in_thread(self._disk.locate, snapshot_id) if self._disk else None

    def drop(self, snapshot_ids: list[str]) -> None:
        """Give their memory back. Those on the disk stay there."""
        for snapshot_id in snapshot_ids:
            if held := self._held.pop(snapshot_id, None):
                self._thread.submit(held.segment.close)
        self._on_gone([snapshot_id for snapshot_id in snapshot_ids if snapshot_id not in self._on_disk])

    def discard(self, snapshot_ids: list[str]) -> None:
        """Remove them for good."""
        if not snapshot_ids:
            return
        self._on_disk.difference_update(snapshot_ids)
        self.drop(snapshot_ids)
        if self._disk:
            self._thread.submit(self._disk.remove, snapshot_ids)
        self._tell(events.SnapshotsDiscarded(snapshot_ids))

    async def close(self) -> None:
        self.drop(list(self._held))
        await asyncio.to_thread(self._thread.shutdown)

    async def _after_writing(self, writing: asyncio.Future[list[str]], done: Callable[[], None]) -> None:
        pruned = await asyncio.shield(writing)
        self._on_disk.difference_update(pruned)
        self._on_gone([snapshot_id for snapshot_id in pruned if snapshot_id not in self._held])
        done()

    def _in_thread[T](self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(work, *arguments))
