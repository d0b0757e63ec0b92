"""How often a draft model is right: in general, in one answer, and by how clearly its guess won."""

from bisect import bisect
from dataclasses import dataclass, field

from pannier.engine.generate.sampling import Guess

_MARGINS = (0.25, 0.5, 1.0, 2.0, 3.0, 5.0)
_PROBABILITIES = (0.1, 0.4)
_FIRST_RATES = (0.35, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95)  # by margin
_FIRST_RATE = 0.65
_FIRST_WEIGHT = 8  # in guesses: the first real ones soon outweigh it
_MEMORY = 32  # guesses


class HitRates:
    """Of one draft model, learnt from all answers."""

    def __init__(self) -> None:
        self.usual, self.weight = _FIRST_RATE, _FIRST_WEIGHT
        self.by_grade = list(_FIRST_RATES * (len(_PROBABILITIES) + 1))


@dataclass(eq=False, slots=True)
class Record:
    """Of one answer. A guess is judged when the real token comes, whether or not a batch verified it."""

    rates: HitRates
    hit_rate: float
    _open: list[tuple[int, int | None]] = field(default_factory=list)  # a draft's tokens, with the model's grades

    def note(self, draft: list[int], guess: Guess) -> float:
        """Return the chance that a guess is right, if the draft before it is."""
        grade = bisect(_MARGINS, guess.margin) + len(_FIRST_RATES) * bisect(_PROBABILITIES, guess.probability)
        self._open += [*((token, None) for token in draft[len(self._open) :]), (guess.token, grade)]
        return self.rates.by_grade[grade]

    def judge(self, tokens: list[int]) -> None:
        """Take the tokens of a step."""
        rates = self.rates
        for token, (guessed, grade) in zip(tokens, self._open, strict=False):
            hit = token == guessed
            if grade is not None:
                rates.weight = min(rates.weight + 1, _MEMORY)
                rates.by_grade[grade] += (hit - rates.by_grade[grade]) / rates.weight
                rates.usual += (hit - rates.usual) / rates.weight
                self.hit_rate += (hit - self.hit_rate) / rates.weight
            if not hit:
                break
        self._open.clear()
