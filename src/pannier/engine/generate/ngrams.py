"""Guesses from a request's own text: what followed the longest earlier match of its last tokens."""

from collections.abc import Iterator

from pannier.engine.schedule.cells import is_media

# How many last tokens must match earlier text, and how often the token after such a match is right, at first sight.
_MATCH_LENGTHS = (1, 2, 4, 8, 16)
_FIRST_RATES = (0.2, 0.4, 0.7, 0.9, 0.97)
_LEARNING_RATE = 0.08
_SEARCHED_TOKENS = 32768
_MEDIA = chr(0x10FFFF)


def first_rates() -> list[float]:
    return list(_FIRST_RATES)


class NGrams:
    """Its hit rates are learnt from every token, whether or not the guess for it was checked in a batch."""

    def __init__(self, tokens: list[int], usual_rates: list[float]) -> None:
        """`usual_rates` start as `first_rates()`, and all answers of a model learn them together, more slowly."""
        # As a string, the history is searched at C speed with no index to build.
        self._text = "".join([_MEDIA if is_media(token) else chr(token) for token in tokens[-_SEARCHED_TOKENS:]])
        self._usual_rates = usual_rates
        self._rates = usual_rates[:]
        self._source = 0  # where the guess starts
        self._matched = 0
        self._searched = True
        self._written = 0  # a match counts only within the answer: every turn opens with the same tokens

    def accept(self, token: int) -> None:
        self.search()
        hit = False
        if self._matched:
            hit = self._text[self._source] == chr(token)
            grade = _grade(self._matched)
            self._rates[grade] += _LEARNING_RATE * (hit - self._rates[grade])
            self._usual_rates[grade] += _LEARNING_RATE / 3 * (hit - self._usual_rates[grade])
        self._text += chr(token)
        self._written += 1
        self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
        self._searched = False

    def search(self) -> None:
        """Look for a longer match of the last tokens. Until then, guesses only go on with the match before."""
        if self._searched:
            return
        self._searched = True
        for length in _MATCH_LENGTHS:
            if self._matched < length <= self._written:
                start = self._text.rfind(self._text[-length:], -_SEARCHED_TOKENS, -1)
                if start < 0:
                    break
                self._source, self._matched = start + length, length

    def guesses(self, draft: list[int], limit: int) -> Iterator[tuple[int, float]]:
        """The tokens that follow a draft, each with its chance if all before it are right. None, if it disagrees."""
        for offset, character in enumerate(self._text[self._source : self._source + limit] if self._matched else ""):
            if character == _MEDIA or (offset < len(draft) and draft[offset] != ord(character)):
                return
            if offset >= len(draft):
                yield ord(character), self._rates[_grade(self._matched + offset)]


def _grade(matched: int) -> int:
    return min(matched.bit_length(), len(_MATCH_LENGTHS)) - 1
