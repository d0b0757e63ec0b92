"""The runner's index of the snapshots that the server holds for it."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from pannier.engine.ipc.protocol import Snapshot
from pannier.engine.schedule.actions import Save
from pannier.engine.schedule.cells import common_length
from pannier.engine.schedule.kv_pool import Sequence

_MIN_GAIN = 8  # tokens: fewer are prefilled again sooner than anything is moved
_MOVES_PER_PREFILL = 32  # about how many tokens of KV cache are moved in the time that one is prefilled
_NEIGHBOURS = 8  # on each side


def worth_moving(gain: int, length: int) -> bool:
    return gain >= max(_MIN_GAIN, length // _MOVES_PER_PREFILL)


class SnapshotIndex:
    """Sorted by tokens, so that the longest common prefixes lie beside a prompt's place, however many there are."""

    def __init__(self, snapshots: Iterable[Snapshot], new_ids: Iterator[str]) -> None:
        self.asked: str | None = None
        self.delivered: str | None = None
        self._by_id = {snapshot.id: snapshot for snapshot in snapshots}
        self._sorted = sorted(self._by_id.values(), key=_order)
        self._new_ids = new_ids

    def __len__(self) -> int:
        return len(self._by_id)

    def nearest(self, owner: str, tokens: list[int]) -> list[Snapshot]:
        place = bisect_left(self._sorted, (owner, tokens, ""), key=_order)
        return [each for each in self._sorted[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS] if each.owner == owner]

    def deliver(self, snapshot_id: str, found: bool) -> None:
        self.asked, self.delivered = None, snapshot_id if found else None
        if not found:
            self.forget(snapshot_id)

    def forget(self, snapshot_id: str) -> None:
        if snapshot := self._by_id.pop(snapshot_id, None):
            del self._sorted[bisect_left(self._sorted, _order(snapshot), key=_order)]

    def add(self, sequence: Sequence, can_rewind: bool) -> Save | None:
        """List a sequence, unless a snapshot has nearly all of it."""
        length = len(sequence.tokens)
        if length < _MIN_GAIN:
            return None
        covered, replaces = 0, []
        for old in self.nearest(sequence.owner, sequence.tokens):
            common = common_length(old.tokens, sequence.tokens)
            covered = max(covered, reusable(common, len(old.tokens), old.checkpoints, can_rewind))
            if continues(common, old.prompt_length) and length >= len(old.tokens):
                replaces.append(old)
        if not worth_moving(length - covered, length):
            return None
        for old in replaces:
            self.forget(old.id)
        lengths = [checkpoint.length for checkpoint in sequence.checkpoints]
        snapshot = Snapshot(next(self._new_ids), sequence.owner, sequence.tokens[:], sequence.prompt_length, lengths)
        self._list(snapshot)
        return Save(sequence.slot, snapshot, tuple(sequence.checkpoints), replaces)

    def undo(self, action: Save) -> None:
        """There was no memory for it, so those that it would have replaced stay."""
        self.forget(action.snapshot.id)
        for old in action.replaces:
            self._list(old)

    def _list(self, snapshot: Snapshot) -> None:
        self._by_id[snapshot.id] = snapshot
        insort(self._sorted, snapshot, key=_order)


def _order(snapshot: Snapshot) -> tuple[str, list[int], str]:
    return snapshot.owner, snapshot.tokens, snapshot.id


def reusable(common: int, length: int, checkpoints: Iterable[int], can_rewind: bool) -> int:
    """How much of a cached sequence serves a prompt that has `common` cells in common with it."""
    if can_rewind or common == length:
        return common
    return max((checkpoint for checkpoint in checkpoints if checkpoint <= common), default=0)


def continues(common: int, prompt_length: int) -> bool:
    """Whether a prompt is the next turn of a cached one, whose answer and its opening then no longer matter."""
    return common >= max(prompt_length - 8, prompt_length * 3 // 4)
