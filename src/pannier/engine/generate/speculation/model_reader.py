"""Runs a smaller model over answers and their drafts."""

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits
from pannier.engine.generate.speculation.proposers import Draft
from pannier.engine.generate.speculation.slots import Slots, Text
from pannier.engine.llama.batch import Rows, Run
from pannier.engine.llama.draft_context import DraftContext
from pannier.engine.schedule.cells import common_length

_OPENING_TOKENS = 4  # attention rests on a text's first tokens, and goes astray without them


class ModelReader:
    """A recurrent model cannot take tokens back, so it drafts in a copy of each slot."""

    def __init__(self, draft: DraftContext) -> None:
        self._context, slots = draft.context, draft.plan.shape.slots
        self._copies_from = slots // 2 if draft.model.recurrent else 0
        self._slots = Slots(draft, self._copies_from or slots)
        self._vocabulary_size = draft.model.vocabulary_size

    def unread(self, draft: Draft, window: int) -> int | None:
        if not self._slots.has_room(draft.decoding):
            return None
        behind = self._slots.behind(draft.decoding, window)
        return min(len(draft.decoding.request.tokens), window, self._slots.longest // 2) if behind is None else behind

    def read(self, drafts: list[Draft], window: int) -> tuple[list[Draft], Logits]:
        drafts = self._slots.take(drafts, window)
        return drafts, self._slots.run([self._next_run(draft, window) for draft in drafts])

    def observe(self, decoding: Decoding, states: Rows) -> None:
        """It needs only the tokens."""

    def forget(self, decoding: Decoding) -> None:
        self._slots.release(decoding)

    def _next_run(self, draft: Draft, window: int) -> Run:
        decoding, text = draft.decoding, self._slots.texts[draft.decoding]
        tokens, count = decoding.request.tokens, self.unread(draft, window) or 0
        new = tokens[max(0, len(tokens) - count) :]
        if not text.length:
            new[:_OPENING_TOKENS] = tokens[:_OPENING_TOKENS]
        new, ahead = self._readable(new), self._readable(draft.tokens)
        run = self._in_copy(text, new, ahead) if self._copies_from else self._in_place(text, new, ahead)
        text.written, text.length, text.ahead = decoding.written, text.length + len(new), ahead
        return run

    def _in_place(self, text: Text, new: list[int], ahead: list[int]) -> Run:
        wanted = new + ahead
        kept = min(common_length(text.ahead, wanted), len(wanted) - 1)
        if kept < len(text.ahead):
            self._context.cut(text.slot, text.length + kept)
        return wanted[kept:], text.length + kept, text.slot, 1

    def _in_copy(self, text: Text, new: list[int], ahead: list[int]) -> Run:
        text.copy = copy = text.slot + self._copies_from
        kept = 0 if new else len(text.ahead)
        if not kept:
            self._context.cut(copy, 0)
            if not ahead:
                return new, text.length, text.slot, 1
            if new:
                self._slots.run([(new, text.length, text.slot, 0)])
            self._context.copy(text.slot, copy)
        return ahead[kept:], text.length + len(new) + kept, copy, 1

    def _readable(self, cells: list[int]) -> list[int]:
        """Images and audio are left out."""
        return [cell if cell < self._vocabulary_size else 0 for cell in cells if cell >= 0]
