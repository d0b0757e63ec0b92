"""Saved prefixes in the server's memory, where they outlive unloading and crashes."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import msgpack

from pannier import llama_build
from pannier.engine.ipc.protocol import Snapshot
from pannier.fleet.disk import DiskTier
from pannier.planner.plan import ContextShape, Files

_LARGEST_GUESS_BYTES = 1 << 30
_MOST = 512  # every prompt is compared with each


def snapshot_kind(files: Files, shape: ContextShape) -> str:
    """Names all that a saved state depends on. It restores across pool sizes, slot counts and placements."""
    return snapshot_family(files) + _digest((shape.cache_type, shape.flash_attention, llama_build.fingerprint()))


def snapshot_family(files: Files) -> str:
    """The beginning of all of a model's kinds."""
    return _digest(files)


def _digest(value: object) -> str:
    return hashlib.sha256(msgpack.encode(value)).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class _Held:
    kind: str
    snapshot: Snapshot
    state: memoryview


class Snapshots:
    def __init__(self, room: Callable[[], int], disk: DiskTier | None) -> None:
        """`room` gives the bytes that snapshots may take at the moment."""
        self.size = 0
        self._room = room
        self._disk = disk
        self._held: OrderedDict[str, _Held] = OrderedDict()  # least recently used first

    def latest(self, kind: str) -> Snapshot | None:
        """The likeliest of a kind or family to be wanted next, unless it is too large to be sent on a guess."""
        held = next((held for held in reversed(self._held.values()) if held.kind.startswith(kind)), None)
        return held.snapshot if held and len(held.state) <= _LARGEST_GUESS_BYTES else None

    async def catalogue(self, kind: str) -> list[Snapshot]:
        on_disk = await asyncio.wrap_future(self._disk.catalogue(kind)) if self._disk else []
        in_memory = [held.snapshot for held in self._held.values() if held.kind == kind]
        return in_memory + [snapshot for snapshot in on_disk if snapshot.id not in self._held]

    def put(self, kind: str, snapshot: Snapshot, state: memoryview) -> list[str]:
        """Return the ids of the snapshots that this pushed out for good."""
        self._held[snapshot.id] = _Held(kind, snapshot, state)
        self.size += len(state)
        if self._disk:
            self._disk.write(kind, snapshot, state)
        dropped = self.shrink()
        return [] if self._disk else dropped

    async def get(self, kind: str, snapshot_id: str) -> bytes | memoryview:
        """Empty, if it is gone."""
        if snapshot_id in self._held:
            self._held.move_to_end(snapshot_id)
            return self._held[snapshot_id].state
        return await asyncio.wrap_future(self._disk.read(kind, snapshot_id)) if self._disk else b""

    def discard(self, kind: str, snapshot_ids: list[str]) -> None:
        for snapshot_id in snapshot_ids:
            if held := self._held.pop(snapshot_id, None):
                self.size -= len(held.state)
            if self._disk:
                self._disk.remove(kind, snapshot_id)

    def shrink(self) -> list[str]:
        room, dropped = self._room(), []
        while len(self._held) > _MOST or self.size > room:
            snapshot_id, held = self._held.popitem(last=False)
            self.size -= len(held.state)
            dropped.append(snapshot_id)
        return dropped

    async def close(self) -> None:
        if self._disk:
            await asyncio.to_thread(self._disk.close)
