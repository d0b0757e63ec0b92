"""What a draft model's passes cost. Until they are measured, that is guessed from the time of a step."""

from pannier.engine.schedule.step_costs import StepCosts

_FIRST_PASS_SHARE = 0.1
_FIRST_TOKEN_SHARE = 0.02
_USUAL_TOKENS = 2  # for each answer. A pass with more is catching up, and says little about the next
_FREE_TOKENS = 8  # for so few, a draft model need not have earned the time
_LONG_TEXT_TOKENS = 32
_RESTING_STEPS = 16


class PassCosts:
    def __init__(self) -> None:
        self._passes = StepCosts()  # by the number of answers
        self._quickest: tuple[float, int] | None = None  # its seconds and its answers
        self._token_s = 0.0
        self._rested_steps = 0

    def pass_s(self, answers: int, step_s: float) -> float:
        return self._passes.decode_s(answers) if self._passes.has_decoded else _FIRST_PASS_SHARE * step_s

    def token_s(self, step_s: float) -> float:
        """In a long text."""
        return self._token_s or _FIRST_TOKEN_SHARE * step_s

    def reading_s(self, tokens: int, step_s: float) -> float:
        return self.token_s(step_s) * max(0, tokens - _FREE_TOKENS)

    def record(self, answers: int, tokens: int, seconds: float, step_s: float) -> None:
        self._rested_steps = 0
        if tokens <= _USUAL_TOKENS * answers:
            self._passes.record_decode(answers, seconds, drafted=False)
            self._quickest = min(self._quickest or (seconds, answers), (seconds, answers))
        elif tokens >= _LONG_TEXT_TOKENS:  # one slow reading must not rule out all later ones
            self._token_s = min(seconds / tokens, 2 * self.token_s(step_s))

    def next_step(self) -> None:
        """Passes that were slow for a while are no longer made, and so not timed. They return to their quickest."""
        self._rested_steps += 1
        if self._quickest and self._rested_steps % _RESTING_STEPS == 0:
            seconds, answers = self._quickest
            self._passes.record_decode(answers, seconds, drafted=False)
