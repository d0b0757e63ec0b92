"""Speculative decoding: drafts from a request's own n-grams, and how many draft tokens are worth verifying."""

from collections.abc import Callable, Mapping

from pannier.engine.schedule.cells import is_media

# How many last tokens must match earlier text, and how often the token after such a match is right, at first sight.
_MATCH_LENGTHS = (1, 2, 4, 8, 16)
_FIRST_RATES = (0.2, 0.4, 0.7, 0.9, 0.97)
_LEARNING_RATE = 0.08
_SEARCHED_TOKENS = 32768
_BATCH_SIZES = (2, 4, 8, 12, 16, 24, 32, 48, 64)  # few sizes are soon measured, and CPU kernels work in fours
_MIN_SPEED_UP = 1.1
_HOPELESS = 0.1
_MEDIA = chr(0x10FFFF)


def first_rates() -> list[float]:
    return list(_FIRST_RATES)


class Drafter:
    """Its hit rates are learnt from every token, whether or not the guess for it was checked in a batch."""

    def __init__(self, tokens: list[int], usual_rates: list[float]) -> None:
        """`usual_rates` start as `first_rates()`, and all drafters of a model learn them together, more slowly."""
        # As a string, the history is searched at C speed with no index to build.
        self._text = "".join([_MEDIA if is_media(token) else chr(token) for token in tokens[-_SEARCHED_TOKENS:]])
        self._usual_rates = usual_rates
        self._rates = usual_rates[:]
        self._source = 0  # where the guess starts
        self._matched = 0
        self._written = 0  # a match counts only within the answer: every turn opens with the same tokens

    def accept(self, token: int) -> None:
        hit = False
        if self._matched:
            hit = self._text[self._source] == chr(token)
            grade = _grade(self._matched)
            self._rates[grade] += _LEARNING_RATE * (hit - self._rates[grade])
            self._usual_rates[grade] += _LEARNING_RATE / 3 * (hit - self._usual_rates[grade])
        self._text += chr(token)
        self._written += 1
        self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
        for length in _MATCH_LENGTHS:
            if self._matched < length <= self._written:
                start = self._text.rfind(self._text[-length:], -_SEARCHED_TOKENS, -1)
                if start < 0:
                    break
                self._source, self._matched = start + length, length

    def chances(self, limit: int) -> list[float]:
        """For each token of the guess, the chance that it and all before it are right."""
        chances: list[float] = []
        chance = 1.0
        for offset, character in enumerate(self._text[self._source : self._source + limit] if self._matched else ""):
            chance *= self._rates[_grade(self._matched + offset)]
            if chance < _HOPELESS or character == _MEDIA:
                break
            chances.append(chance)
        return chances

    def draft(self, length: int) -> list[int]:
        return [ord(character) for character in self._text[self._source : self._source + length]]


def _grade(matched: int) -> int:
    return min(matched.bit_length(), len(_MATCH_LENGTHS)) - 1


def draft_lengths[Key](chances: Mapping[Key, list[float]], limit: int, cost: Callable[[int], float]) -> dict[Key, int]:
    """The draft lengths, over all the answers in a batch, that give the most tokens a second. Often none."""
    ranked = sorted(((chance, key) for key, row in chances.items() for chance in row), key=lambda pair: -pair[0])
    if not ranked:
        return {}
    plain = len(chances)
    best_rate, best_count = _MIN_SPEED_UP * plain / cost(plain), 0
    for size in _BATCH_SIZES:
        count = min(size, limit) - plain
        if count > 0:
            rate = (plain + sum(chance for chance, _ in ranked[:count])) / cost(plain + min(count, len(ranked)))
            if rate > best_rate:
                best_rate, best_count = rate, count
            if count >= len(ranked):
                break
    lengths: dict[Key, int] = {}
    for _, key in ranked[:best_count]:
        lengths[key] = lengths.get(key, 0) + 1
    return lengths
