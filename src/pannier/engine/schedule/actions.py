"""What the scheduler asks to be done to the model's memory before a batch. Slots are llama.cpp's sequence ids."""

from dataclasses import dataclass

from pannier.engine.ipc.protocol import Snapshot


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The part of a sequence's state that cannot be wound back, as it was at one length."""

    length: int
    state: bytes | memoryview = b""  # filled in by Mark or Restore


@dataclass(frozen=True, slots=True)
class Copy:
    """Make an empty slot share all of another's cells."""

    source: int
    slot: int


@dataclass(frozen=True, slots=True)
class Cut:
    """Drop a slot's cells from this position on, after loading the checkpoint if there is one."""

    slot: int
    position: int
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True, slots=True)
class Mark:
    slot: int
    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class Save:
    """Hand a slot's state to the server, as a snapshot."""

    slot: int
    snapshot: Snapshot
    checkpoints: tuple[Checkpoint, ...]
    replaces: list[Snapshot]


@dataclass(frozen=True, slots=True)
class Fetch:
    """Ask the server for a snapshot."""

    snapshot_id: str


@dataclass(frozen=True, slots=True)
class Restore:
    """Load the snapshot that was fetched into an empty slot."""

    slot: int
    snapshot_id: str
    checkpoints: tuple[Checkpoint, ...]


Action = Copy | Cut | Mark | Save | Fetch | Restore
