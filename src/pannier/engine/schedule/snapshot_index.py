"""The runner's catalogue of the snapshots that the server holds for it."""

from collections.abc import Iterable, Iterator

from pannier.engine.ipc.protocol import Snapshot
from pannier.engine.schedule.actions import Save
from pannier.engine.schedule.cells import common_length
from pannier.engine.schedule.kv_pool import Sequence

_MIN_GAIN = 8  # tokens: fewer are read again sooner than anything is moved
_MOVES_PER_READ = 32  # about how many tokens of state are moved in the time that one is read


def worth_moving(gain: int, length: int) -> bool:
    return gain >= max(_MIN_GAIN, length // _MOVES_PER_READ)


class SnapshotIndex:
    def __init__(self, snapshots: Iterable[Snapshot], new_ids: Iterator[str], asked: str | None = None) -> None:
        self.snapshots = {snapshot.id: snapshot for snapshot in snapshots}
        self.asked = asked
        self.delivered: str | None = None
        self._new_ids = new_ids

    def deliver(self, snapshot_id: str, found: bool) -> None:
        self.asked, self.delivered = None, snapshot_id if found else None
        if not found:
            self.forget(snapshot_id)

    def forget(self, snapshot_id: str) -> None:
        self.snapshots.pop(snapshot_id, None)

    def add(self, sequence: Sequence, can_rewind: bool) -> Save | None:
        """Take in a sequence, unless the shelf has nearly all of it."""
        length = len(sequence.tokens)
        if length < _MIN_GAIN:
            return None
        covered, replaces = 0, []
        for old in self.snapshots.values():
            if old.owner == sequence.owner:
                common = common_length(old.tokens, sequence.tokens)
                covered = max(covered, reusable(common, len(old.tokens), old.checkpoints, can_rewind))
                if continues(common, old.prompt_length) and length >= len(old.tokens):
                    replaces.append(old.id)
        if not worth_moving(length - covered, length):
            return None
        for snapshot_id in replaces:
            del self.snapshots[snapshot_id]
        lengths = [checkpoint.length for checkpoint in sequence.checkpoints]
        snapshot = Snapshot(next(self._new_ids), sequence.owner, sequence.tokens[:], sequence.prompt_length, lengths)
        self.snapshots[snapshot.id] = snapshot
        return Save(sequence.slot, snapshot, tuple(sequence.checkpoints), replaces)


def reusable(common: int, length: int, checkpoints: Iterable[int], can_rewind: bool) -> int:
    """How much of a cached sequence serves a prompt that has `common` cells in common with it."""
    if can_rewind or common == length:
        return common
    return max((checkpoint for checkpoint in checkpoints if checkpoint <= common), default=0)


def continues(common: int, prompt_length: int) -> bool:
    """Whether a prompt is the next turn of a cached one, whose answer and its opening then no longer matter."""
    return common >= max(prompt_length - 8, prompt_length * 3 // 4)
