"""A draft's KV cache. It reads an answer only when asked about it, and only the end of a long text.

A gap in what it knows costs hits and never correctness, so it has no part in prefill, prefixes, snapshots or recovery.
"""

from dataclasses import dataclass, field

import numpy as np

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits
from pannier.engine.generate.speculation.proposers import Draft
from pannier.engine.llama.batch import Rows, Run
from pannier.engine.llama.draft_context import DraftContext

LONGEST_DRAFT = 64
SHORTEST_WINDOW = 128
_LONGEST_TEXT = 2048
_SMALLEST_PART = 2 * LONGEST_DRAFT


@dataclass(eq=False, slots=True)
class Text:
    """What one slot holds."""

    slot: int
    written: int = 0  # the answer's length when it was last read
    length: int = 0  # of the real text in the slot
    ahead: list[int] = field(default_factory=list)  # the draft tokens that follow it
    copy: int | None = None  # the slot that holds those, if it is another


class Slots:
    """Shares a draft's slots and pool out equally. A text that outgrows its part is dropped, and read anew."""

    def __init__(self, draft: DraftContext, count: int) -> None:
        self.texts: dict[Decoding, Text] = {}
        self._context = draft.context
        self._free = list(reversed(range(min(count, draft.plan.shape.pool_tokens // _SMALLEST_PART))))
        self._largest_part = max(_SMALLEST_PART, min(_LONGEST_TEXT, draft.model.trained_tokens))

    @property
    def longest(self) -> int:
        """The most that a text may hold now, beside its draft."""
        return min(self._largest_part, self._context.shape.pool_tokens // max(1, len(self.texts))) - LONGEST_DRAFT

    def behind(self, decoding: Decoding, window: int) -> int | None:
        """How many of an answer's tokens its slot lacks. None if it has to start again, or that is cheaper."""
        if not (text := self.texts.get(decoding)) or not text.length:
            return None
        count = decoding.written - text.written
        return count if count <= min(window, self.longest - text.length) else None

    def has_room(self, decoding: Decoding) -> bool:
        return decoding in self.texts or bool(self._free)

    def take(self, drafts: list[Draft], window: int) -> list[Draft]:
        """Give slots to the drafts, empty ones to those that start again, and return the drafts that have one."""
        for draft in drafts:
            if draft.decoding not in self.texts and self._free:
                self.texts[draft.decoding] = Text(self._free.pop())
        asked, longest = {draft.decoding for draft in drafts}, self.longest
        for decoding, text in self.texts.items():
            if self.behind(decoding, window) is None if decoding in asked else text.length > longest:
                self._empty(text)
        return [draft for draft in drafts if draft.decoding in self.texts]

    def release(self, decoding: Decoding) -> None:
        if text := self.texts.pop(decoding, None):
            self._empty(text)
            self._free.append(text.slot)

    def run(self, runs: list[Run], states: list[Rows] | None = None) -> Logits:
        """Like one batch. What does not fit in it is read beforehand."""
        size = self._context.shape.batch_tokens
        last = size // len(runs)
        for index, (cells, position, slot, outputs) in enumerate(runs):
            if (early := len(cells) - last) > 0:
                for start in range(0, early, size):
                    part = slice(start, min(early, start + size))
                    part_states = states[index][part] if states else None
                    self._context.process([(cells[part], position + start, slot, 0)], None, part_states)
                runs[index] = cells[early:], position + early, slot, outputs
        self._context.process(runs, None, np.concatenate([each[-last:] for each in states]) if states else None)
        return self._context.output_rows()

    def _empty(self, text: Text) -> None:
        self._context.cut(text.slot, 0)
        if text.copy is not None:
            self._context.cut(text.copy, 0)
        text.length, text.ahead, text.copy = 0, [], None
