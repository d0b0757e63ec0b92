"""Finds stop strings in a text that arrives in pieces."""

import re
from bisect import bisect_left
from collections.abc import Sequence


class Stops:
    """Lets text through as soon as it cannot be part of a stop string. The result is the same however it is split."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = sorted(strings)
        self._longest = max(map(len, strings))
        self._start = re.compile("|".join({re.escape(string[0]) for string in strings}))
        self.held = ""  # once a string is found: that string and what came after it
        self.found: str | None = None

    def feed(self, text: str) -> str:
        if self.found is not None:
            return ""
        text = self.held + text
        if not self._start.search(text):
            return text
        hits = [(at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0]
        if hits:
            _, cut, self.found = min(hits)  # the one that is complete first
        else:
            starts = (match.start() for match in self._start.finditer(text, max(0, len(text) - self._longest)))
            cut = next((at for at in starts if self._begins_one(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Give up what was held back, now that nothing follows it."""
        if self.found is not None:
            return ""
        text, self.held = self.held, ""
        return text

    def _begins_one(self, text: str) -> bool:
        index = bisect_left(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)
