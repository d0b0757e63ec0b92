"""Counts the cells that sequences take in the pool, where they share their common beginnings."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pannier.engine.schedule.actions import Checkpoint
from pannier.engine.schedule.cells import is_media, positions


@dataclass(eq=False, slots=True)
class Sequence:
    """The cells of one slot."""

    slot: int
    owner: str
    tokens: list[int] = field(default_factory=list)
    position: int = 0
    prompt_length: int = 0
    checkpoints: list[Checkpoint] = field(default_factory=list)  # shortest first
    # Stretches of cells that were written in one go, by identity. Sequences share the start of a stretch.
    stretches: list[tuple[object, int]] = field(default_factory=list)
    private_tail: int = 0  # cells after the stretches, which no other sequence has
    offered: bool = False  # as a snapshot, since it last ran

    def append(self, cells: list[int]) -> None:
        self.tokens += cells
        self.private_tail += len(cells)
        self.position += positions(cells) if is_media(min(cells)) else len(cells)

    def cut(self, length: int) -> None:
        self.position -= positions(self.tokens[length:])
        excess = len(self.tokens) - length - self.private_tail
        self.private_tail = max(0, -excess)
        while excess > 0:
            stretch, count = self.stretches.pop()
            if count > excess:
                self.stretches.append((stretch, count - excess))
            excess -= count
        del self.tokens[length:]
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.length <= length]

    def branch(self, slot: int, length: int) -> Sequence:
        """A new sequence that shares the first cells of this one."""
        shared_tail = self.private_tail - (len(self.tokens) - length)
        if shared_tail > 0:
            self.stretches.append((object(), shared_tail))
            self.private_tail -= shared_tail
        twin = Sequence(
            slot, self.owner, self.tokens[:], self.position, 0, self.checkpoints, self.stretches[:], self.private_tail
        )
        twin.cut(length)
        return twin


def cells_held(sequences: Iterable[Sequence], window: int) -> int:
    """The pool that these sequences need. Sliding-window layers keep a window for each, and share nothing."""
    longest: dict[object, int] = {}
    private = windowed = 0
    for sequence in sequences:
        private += sequence.private_tail
        windowed += min(window, len(sequence.tokens))
        for stretch, count in sequence.stretches:
            longest[stretch] = max(count, longest.get(stretch, 0))
    return max(private + sum(longest.values()), windowed)
