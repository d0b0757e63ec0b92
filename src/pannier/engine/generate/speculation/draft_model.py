"""The proposer that costs time: a smaller model or an MTP head, which adds one token to some drafts in each pass."""

from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits
from pannier.engine.generate.speculation.head_readers import HeadReader, SharingHeadReader
from pannier.engine.generate.speculation.hit_rates import HitRates, Record
from pannier.engine.generate.speculation.model_reader import ModelReader
from pannier.engine.generate.speculation.pass_costs import PassCosts
from pannier.engine.generate.speculation.prices import Prices
from pannier.engine.generate.speculation.proposers import Draft
from pannier.engine.generate.speculation.slots import SHORTEST_WINDOW
from pannier.engine.llama.batch import Rows
from pannier.engine.llama.draft_context import DraftContext

_LONGEST_WINDOW = 1024
_WINDOW_STEPS = 4  # the most that it reads of a text takes about as long as these many steps
_AT_STAKE = 0.5  # of a saving that is only foreseen, since the costs behind it are hopeful
_TRIAL_SHARE = 0.01  # of the time goes to finding out whether a model that did not pay has begun to
_LEAST_TRIAL_SHARE = 0.001  # each trial in vain halves it
_TRIAL_STEPS = 16


class Reader(Protocol):
    def unread(self, draft: Draft, window: int) -> int | None:
        """How many tokens of the answer it has to read to go on with a draft, or None if it cannot."""
        ...

    def read(self, drafts: list[Draft], window: int) -> tuple[list[Draft], Logits]:
        """The logits after each of the drafts that it has room for. A text that it does not know is cut to `window`."""
        ...

    def observe(self, decoding: Decoding, states: Rows) -> None:
        """Take the model's hidden state for each token that a step added to an answer."""

    def forget(self, decoding: Decoding) -> None: ...


def reader_of(draft: DraftContext) -> Reader:
    if draft.is_head:
        return SharingHeadReader(draft) if draft.shares_cache else HeadReader(draft)
    return ModelReader(draft)


@dataclass(eq=False, slots=True)
class _Answer:
    record: Record
    worth_s: float = 0.0  # what the model has saved, or would have had it read the text
    forgone_s: float = 0.0  # the part of that since it fell behind


class DraftModel:
    """Reading a text costs time, so it waits until the answer looks long enough to pay for that."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._rates = HitRates()
        self._answers: dict[Decoding, _Answer] = {}
        self._costs = PassCosts()
        self._last_worth_s = 0.0  # to an answer
        self._trial_share, self._trial_credit_s = _TRIAL_SHARE, 0.0
        self._trial_steps = 0
        self._passed: set[Decoding] = set()  # in this step
        self._ahead: set[Decoding] = set()  # it has read on from their ends, and no step has followed

    def begin_step(self, decodings: list[Decoding]) -> None:
        """Answers that are paused leave their places to these."""
        for paused in self._answers.keys() - decodings:
            self.forget(paused)
        self._ahead |= self._passed
        self._passed.clear()
        self._costs.next_step()

    def extend(self, drafts: list[Draft], prices: Prices) -> bool:
        step_s = prices.step_s(prices.answers)
        window = min(max(SHORTEST_WINDOW, int(_WINDOW_STEPS * step_s / self._costs.token_s(step_s))), _LONGEST_WINDOW)
        unread = {
            draft: count
            for draft in drafts
            if draft.is_open
            and draft.decoding not in self._ahead
            and (count := self._reader.unread(draft, window)) is not None
        }
        reading_s = {draft: self._costs.reading_s(count, step_s) for draft, count in unread.items()}
        if not (chosen := unread and self._choose(reading_s, sum(len(draft.tokens) for draft in drafts), prices)):
            return False
        started = perf_counter()
        chosen, rows = self._reader.read(chosen, window)
        self._passed.update(draft.decoding for draft in chosen)
        grew = [self._guess(draft, logits) for draft, logits in zip(chosen, rows, strict=True)]
        self._costs.record(len(chosen), sum(unread[draft] for draft in chosen), perf_counter() - started, step_s)
        return any(grew)

    def observe(self, decoding: Decoding, tokens: list[int], states: Rows | None) -> None:
        self._settle(decoding)
        if answer := self._answers.get(decoding):
            answer.record.judge(tokens)
        if states is not None:
            self._reader.observe(decoding, states)

    def forget(self, decoding: Decoding) -> None:
        self._settle(decoding)
        if answer := self._answers.pop(decoding, None):
            self._last_worth_s = answer.worth_s
        self._reader.forget(decoding)

    def _settle(self, decoding: Decoding) -> None:
        self._passed.discard(decoding)
        self._ahead.discard(decoding)

    def _answer(self, draft: Draft) -> _Answer:
        if (decoding := draft.decoding) not in self._answers:
            self._answers[decoding] = _Answer(Record(self._rates, self._rates.usual))
        return self._answers[decoding]

    def _choose(self, reading_s: dict[Draft, float], drafted: int, prices: Prices) -> list[Draft]:
        step_s = prices.step_s(prices.answers)
        chances = {draft: draft.chance * self._answer(draft).record.hit_rate for draft in reading_s}
        ranked = sorted(chances, key=chances.__getitem__, reverse=True)
        count, saved_s = prices.best_pass(
            [chances[draft] for draft in ranked],
            self._answer(ranked[0]).record.hit_rate,
            drafted,
            lambda answers: self._costs.pass_s(answers, step_s),
            is_first=not self._passed,
        )
        if count:
            self._trial_share = _TRIAL_SHARE
            worth_s = self._last_worth_s if prices.answers == 1 else 0  # what pays in a batch now may not for long
            each_s = saved_s / count
            return [draft for draft in ranked[:count] if self._has_earned(draft, reading_s[draft], each_s, worth_s)]
        if self._passed or ranked[0].tokens:
            return []
        return ranked[:1] if self._on_trial(reading_s[ranked[0]], step_s) else []

    def _has_earned(self, draft: Draft, reading_s: float, saved_s: float, worth_s: float) -> bool:
        """Whether to read now. The model is expected to save `worth_s` in all, or else as much again as it forwent."""
        answer, decoding = self._answer(draft), draft.decoding
        if not self._passed:
            answer.worth_s += saved_s
            answer.forgone_s += saved_s
        most_s = decoding.request.tokens_left * saved_s / (1 + answer.record.hit_rate)
        expected_s = max(answer.forgone_s, _AT_STAKE * (worth_s - answer.worth_s))
        if reading_s > min(expected_s, _AT_STAKE * most_s):
            return False
        answer.forgone_s = 0.0
        return True

    def _on_trial(self, reading_s: float, step_s: float) -> bool:
        """Whether to make a pass that does not seem to pay. The time for a run of them is saved up beforehand."""
        self._trial_credit_s += self._trial_share * step_s
        pass_s = self._costs.pass_s(1, step_s)
        if not self._trial_steps and self._trial_credit_s >= reading_s + _TRIAL_STEPS * pass_s:
            self._trial_steps = _TRIAL_STEPS
            self._trial_share = max(self._trial_share / 2, _LEAST_TRIAL_SHARE)
        if not self._trial_steps or self._trial_credit_s < reading_s + pass_s:
            self._trial_steps = 0
            return False
        self._trial_steps -= 1
        self._trial_credit_s -= reading_s + pass_s
        return True

    def _guess(self, draft: Draft, logits: Logits) -> bool:
        guess = draft.decoding.guess(logits, draft.tokens)
        if guess and draft.add(guess.token, self._answer(draft).record.note(draft.tokens, guess)):
            return True
        draft.close()
        return False
