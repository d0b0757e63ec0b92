"""Runs an MTP head over answers and their drafts."""

from collections import deque

import numpy as np

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits
from pannier.engine.generate.speculation.proposers import Draft
from pannier.engine.generate.speculation.slots import SHORTEST_WINDOW, Slots
from pannier.engine.llama.batch import Rows, Run
from pannier.engine.llama.draft_context import DraftContext, hidden_states


class _Head:
    """A head reads each token with the hidden state that led to it: the model's, and in a draft its own."""

    def __init__(self, draft: DraftContext, kept_states: int) -> None:
        self._context, self._kept_states = draft.context, kept_states
        self._states: dict[Decoding, deque[Rows]] = {}  # one for each of an answer's last tokens
        self._own_states: dict[Decoding, list[Rows]] = {}  # one for each token of its draft

    def observe(self, decoding: Decoding, states: Rows) -> None:
        self._states.setdefault(decoding, deque(maxlen=self._kept_states)).extend(states.copy())
        self._own_states[decoding] = []

    def forget(self, decoding: Decoding) -> None:
        self._states.pop(decoding, None)
        self._own_states.pop(decoding, None)

    def _can_follow(self, draft: Draft) -> bool:
        """It has no state for a token that another proposer added."""
        return draft.decoding in self._states and len(self._own_states[draft.decoding]) == len(draft.tokens)

    def _keep_own_states(self, drafts: list[Draft]) -> None:
        for draft, state in zip(drafts, hidden_states(self._context, len(drafts)).copy(), strict=True):
            self._own_states[draft.decoding].append(state)


class HeadReader(_Head):
    """For a head with a KV cache of its own, which holds the answer and none of the prompt."""

    def __init__(self, draft: DraftContext) -> None:
        super().__init__(draft, SHORTEST_WINDOW)
        self._slots = Slots(draft, draft.plan.shape.slots)

    def unread(self, draft: Draft, window: int) -> int | None:
        if not (self._can_follow(draft) and self._slots.has_room(draft.decoding)):
            return None
        behind = self._slots.behind(draft.decoding, SHORTEST_WINDOW)
        return min(len(self._states[draft.decoding]), self._slots.longest // 2) if behind is None else behind

    def read(self, drafts: list[Draft], window: int) -> tuple[list[Draft], Logits]:
        drafts = self._slots.take(drafts, SHORTEST_WINDOW)
        runs, states = zip(*map(self._next_run, drafts), strict=True)
        rows = self._slots.run(list(runs), list(states))
        self._keep_own_states(drafts)
        return drafts, rows

    def forget(self, decoding: Decoding) -> None:
        super().forget(decoding)
        self._slots.release(decoding)

    def _next_run(self, draft: Draft) -> tuple[Run, Rows]:
        decoding, text = draft.decoding, self._slots.texts[draft.decoding]
        own_states = self._own_states[decoding]
        if draft.tokens and text.length:
            return (draft.tokens[-1:], text.length + len(draft.tokens) - 1, text.slot, 1), own_states[-1][None]
        self._context.cut(text.slot, text.length)  # drafts that were right are read again, with the model's states
        count = self.unread(draft, SHORTEST_WINDOW) or 0
        tokens = [max(0, token) for token in decoding.request.tokens[-count:]]
        states = [self._states[decoding][index] for index in range(-len(tokens), 0)]
        run = tokens + draft.tokens, text.length, text.slot, 1
        text.written, text.length = decoding.written, text.length + len(tokens)
        return run, np.array(states + own_states)


class SharingHeadReader(_Head):
    """For a head that reads the model's KV cache and writes none, so all of a draft has one position."""

    def __init__(self, draft: DraftContext) -> None:
        super().__init__(draft, 1)

    def unread(self, draft: Draft, window: int) -> int | None:
        return 0 if self._can_follow(draft) else None

    def read(self, drafts: list[Draft], window: int) -> tuple[list[Draft], Logits]:
        runs: list[Run] = []
        for draft in drafts:
            request = draft.decoding.request
            assert request.sequence
            runs.append(((draft.tokens or request.tokens)[-1:], request.sequence.position, request.sequence.slot, 1))
        states = [(self._own_states[draft.decoding] or self._states[draft.decoding])[-1] for draft in drafts]
        self._context.process(runs, None, np.array(states))
        rows = self._context.output_rows()
        self._keep_own_states(drafts)
        return drafts, rows
