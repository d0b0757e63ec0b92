"""Text that arrives in pieces, read as if it were all there.

A `Reader` is a generator that yields whenever it cannot decide without more text. No reader sees
where the pieces were cut, so no result depends on it. Nothing looks further ahead than a marker's
length and nothing is read twice, which keeps the time linear.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache

type Reader[T] = Generator[None, None, T]

_MOST_SPACE = 64  # between the words of a phrase
_SPACE = re.compile(r"\s*")


class MalformedError(ValueError):
    """The text is not what its first marker promised."""


class Stream:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended
        self._text = text
        self._at = 0
        self._recorded: list[str] | None = None
        self._recorded_to = 0

    def add(self, text: str) -> None:
        if self._recorded is not None:
            self._recorded.append(self._text[self._recorded_to : self._at])
        self._text = self._text[self._at :] + text
        self._at = self._recorded_to = 0

    def record(self) -> None:
        """Start to keep what is consumed."""
        self._recorded, self._recorded_to = [], self._at

    def recording(self) -> str:
        """Return what was consumed since `record`, and stop keeping it."""
        earlier, self._recorded = self._recorded or [], None
        return "".join(earlier) + self._text[self._recorded_to : self._at]

    def skip(self, count: int) -> None:
        """Consume characters that were already seen."""
        self._at += count

    def peek(self, ahead: int = 0) -> Reader[str]:
        """Return a coming character, or "" past the end."""
        while self._at + ahead >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def sees(self, text: str, ahead: int = 0) -> Reader[bool]:
        """Tell whether exactly this text comes next."""
        while True:
            coming = self._text[self._at + ahead : self._at + ahead + len(text)]
            if coming == text or self.ended or not text.startswith(coming):
                return coming == text
            yield

    def measure(self, phrase: str) -> Reader[int | None]:
        """Return the length of the phrase if it comes next, however its words are spaced."""
        ahead = 0
        for word in phrase.split():
            limit = ahead + _MOST_SPACE
            while ahead < limit and (yield from self.peek(ahead)).isspace():
                ahead += 1
            if not (yield from self.sees(word, ahead)):
                return None
            ahead += len(word)
        return ahead

    def take(self, phrase: str) -> Reader[bool]:
        """Consume the phrase if it comes next."""
        length = yield from self.measure(phrase)
        self._at += length or 0
        return length is not None

    def expect(self, phrase: str) -> Reader[None]:
        if not (yield from self.take(phrase)):
            raise MalformedError

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reader[str]:
        """Consume and return a run of characters, given as `[...]*`."""
        pieces = []
        while True:
            run = characters.match(self._text, self._at)
            assert run is not None
            pieces.append(run[0])
            self._at = run.end()
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Reader[str]:
        """Pass text on up to the first, then longest, marker. Return that, not consumed, or "" at the end."""
        whole, whole_or_begun = _searches(markers)
        while True:
            found = (whole if self.ended else whole_or_begun).search(self._text, self._at)
            stop = found.start() if found else len(self._text)
            if stop > self._at:
                sink(self._text[self._at : stop])
                self._at = stop
            if found and found.lastgroup == "whole":
                return found[0]
            if self.ended:
                return ""
            yield

    def through(self, marker: str) -> Reader[str]:
        """Return the text before a marker that must come, and consume both."""
        pieces: list[str] = []
        if not (yield from self.until((marker,), pieces.append)):
            raise MalformedError
        self._at += len(marker)
        return "".join(pieces)


def complete[T](reader: Reader[T]) -> T:
    """Run a reader of a stream that has ended, and so never waits."""
    try:
        next(reader)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("the reader waited for text after the end")


@lru_cache(maxsize=256)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    if not markers:
        nothing = re.compile(r"\A(?!)")
        return nothing, nothing
    whole = "(?P<whole>" + "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) + ")"
    beginnings = {re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))}
    first = "(?=[" + re.escape("".join({marker[0] for marker in markers})) + "])"
    return re.compile(whole), re.compile(rf"{first}(?:(?:{'|'.join(beginnings)})\Z|{whole})")
