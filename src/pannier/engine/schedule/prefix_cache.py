"""The prefix cache: which slot holds which cells. It decides, and records what must be done as actions."""

from dataclasses import dataclass

from pannier.engine.ipc.protocol import Snapshot
from pannier.engine.schedule.actions import Action, Checkpoint, Copy, Cut, Fetch, Mark, Restore
from pannier.engine.schedule.cells import common_length
from pannier.engine.schedule.kv_pool import Sequence, cells_held
from pannier.engine.schedule.snapshot_index import SnapshotIndex, continues, reusable, worth_moving

_CHECKPOINTS_PER_SEQUENCE = 3  # the first, which is usually the system prompt's, and the latest


@dataclass(frozen=True, slots=True)
class Match:
    """The best place to start a prompt from."""

    source: Sequence | Snapshot | None = None
    length: int = 0
    common: int = 0  # the most that any cached prompt has in common with it, reusable or not


class PrefixCache:
    def __init__(self, pool_tokens: int, slots: int, can_rewind: bool, window: int, snapshots: SnapshotIndex) -> None:
        self.pool_tokens = pool_tokens
        self.may_grow = True  # until the server says otherwise
        self.can_rewind = can_rewind
        self.snapshots = snapshots
        self._actions: list[Action] = []
        self._window = window
        self._free_slots = list(reversed(range(slots)))
        self._active: list[Sequence] = []
        self._idle: list[Sequence] = []  # least recently used first
        self._held_at_most = 0  # counting is put off until this bound says that the pool may be full

    @property
    def has_slot(self) -> bool:
        return bool(self._free_slots or self._idle)

    def match(self, owner: str, tokens: list[int]) -> Match:
        """The last token is never matched: its logits are needed."""
        best, most = Match(), 0
        sources: list[Sequence | Snapshot] = [
            *reversed(self._idle),
            *self._active,
            *self.snapshots.nearest(owner, tokens),
        ]
        for source in sources:
            if source.owner != owner:
                continue
            common = min(common_length(source.tokens, tokens), len(tokens) - 1)
            most = max(most, common)
            if isinstance(source, Sequence):
                length = reusable(common, len(source.tokens), (c.length for c in source.checkpoints), self.can_rewind)
                better = length > best.length
            else:
                length = reusable(common, len(source.tokens), source.checkpoints, self.can_rewind)
                fits = self.may_grow or len(source.tokens) <= max(self.pool_tokens, len(tokens))
                better = fits and worth_moving(length - best.length, len(source.tokens))
            if better:
                best = Match(source, length)
        return Match(best.source, best.length, most)

    def demand(self, match: Match | None = None) -> int:
        """The cells that cannot be evicted, were a sequence opened from this match."""
        if match is None or match.source is None:
            return cells_held(self._active, self._window)
        if isinstance(match.source, Snapshot):
            return self.demand() + len(match.source.tokens)
        return cells_held([*self._active, match.source.branch(-1, match.length)], self._window)

    def at_hand(self, match: Match) -> bool:
        """Whether a match can be opened now. If not, it has been sent for."""
        if not isinstance(match.source, Snapshot) or match.source.id == self.snapshots.delivered:
            return True
        if self.snapshots.asked is None:
            self.snapshots.asked = match.source.id
            self._actions.append(Fetch(match.source.id))
        return False

    def open(self, owner: str, match: Match, promised: int) -> Sequence:
        """Start a sequence. The caller has seen that there is a slot, and room for the demand and `promised` more."""
        if isinstance(match.source, Sequence):
            sequence = self._branch(match.source, match.length, promised)
        else:
            sequence = Sequence(self._take_slot(), owner)
            self._active.append(sequence)
            if match.source is not None:
                self._restore(sequence, match.source)
                self.cut(sequence, match.length)
        return sequence

    def append(self, sequence: Sequence, cells: list[int]) -> None:
        sequence.append(cells)
        self._held_at_most += len(cells)

    def cut(self, sequence: Sequence, length: int) -> None:
        """Wind a sequence back: to a checkpoint, or within its last batch, if the model cannot rewind."""
        if length < len(sequence.tokens):
            sequence.cut(length)
            self._actions.append(Cut(sequence.slot, sequence.position, self._checkpoint_at_end(sequence)))

    def mark(self, sequence: Sequence) -> None:
        """Let later prompts branch off at the sequence's present length."""
        if not self.can_rewind and self._checkpoint_at_end(sequence) is None:
            checkpoint = Checkpoint(len(sequence.tokens))
            first, later = sequence.checkpoints[:1], [*sequence.checkpoints[1:], checkpoint]
            sequence.checkpoints = first + later[1 - _CHECKPOINTS_PER_SEQUENCE :]
            self._actions.append(Mark(sequence.slot, checkpoint))

    def close(self, sequence: Sequence) -> None:
        """Keep the sequence for later prompts, until its room is needed."""
        self._active.remove(sequence)
        self._idle.append(sequence)
        sequence.offered = False

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def make_room(self, count: int, spare: Sequence | None = None) -> bool:
        """Evict idle sequences until this many more cells fit, and say whether they do."""
        while self._held_at_most + count > self.pool_tokens:
            self._count()
            if self._held_at_most + count > self.pool_tokens and not self._evict(spare):
                return False
        return True

    def save_one(self) -> bool:
        """Copy the oldest idle sequence that is worth it to the server, and say whether there was one."""
        return any(self._save(sequence) for sequence in self._idle)

    def limit_checkpoints(self, budget_bytes: int) -> int:
        """Drop checkpoints, those of the least recently used sequences first, until they fit. Return their size."""
        kept: set[Checkpoint] = set()
        for sequence in reversed([*self._idle, *self._active]):
            for checkpoint in reversed(sequence.checkpoints):
                if checkpoint not in kept and len(checkpoint.state) <= budget_bytes:
                    kept.add(checkpoint)
                    budget_bytes -= len(checkpoint.state)
            sequence.checkpoints = [checkpoint for checkpoint in sequence.checkpoints if checkpoint in kept]
        return sum(len(checkpoint.state) for checkpoint in kept)

    def _branch(self, source: Sequence, length: int, promised: int) -> Sequence:
        if source in self._idle and self._should_take_over(source, length, promised):
            if not continues(length, source.prompt_length):
                self._save(source)
            self._idle.remove(source)
            self._active.append(source)
            self.cut(source, length)
            return source
        if length == len(source.tokens):
            self.mark(source)
        sequence = source.branch(self._take_slot(spare=source), length)
        self._active.append(sequence)
        self._count()
        self.make_room(0, spare=source)
        # The checkpoint is loaded even at the source's end: it gives the copy a window and a state of its own.
        self._actions += [
            Copy(source.slot, sequence.slot),
            Cut(sequence.slot, sequence.position, self._checkpoint_at_end(sequence)),
        ]
        return sequence

    def _should_take_over(self, source: Sequence, length: int, promised: int) -> bool:
        if continues(length, source.prompt_length) or (not self._free_slots and self._idle == [source]):
            return True
        both = [*self._active, source, source.branch(-1, length)]
        return cells_held(both, self._window) + promised > self.pool_tokens

    def _restore(self, sequence: Sequence, snapshot: Snapshot) -> None:
        self.make_room(len(snapshot.tokens))
        self._held_at_most += len(snapshot.tokens)
        sequence.append(snapshot.tokens)
        sequence.checkpoints = [Checkpoint(length) for length in snapshot.checkpoints]
        self._actions.append(Restore(sequence.slot, snapshot.id, tuple(sequence.checkpoints)))
        self.snapshots.delivered = None

    def _take_slot(self, spare: Sequence | None = None) -> int:
        if not self._free_slots:
            self._evict(spare)
        return self._free_slots.pop()

    def _evict(self, spare: Sequence | None) -> bool:
        victim = next((sequence for sequence in self._idle if sequence is not spare), None)
        if victim is None:
            return False
        self._save(victim)
        self._idle.remove(victim)
        self._free_slots.append(victim.slot)
        self._actions.append(Cut(victim.slot, 0))
        return True

    def _save(self, sequence: Sequence) -> bool:
        action = None if sequence.offered else self.snapshots.add(sequence, self.can_rewind)
        sequence.offered = True
        if action:
            self._actions.append(action)
        return action is not None

    def _count(self) -> None:
        self._held_at_most = cells_held([*self._active, *self._idle], self._window)

    @staticmethod
    def _checkpoint_at_end(sequence: Sequence) -> Checkpoint | None:
        return next((c for c in sequence.checkpoints if c.length == len(sequence.tokens)), None)
