"""Follows an answer until its thinking ends, and ends it when it must."""


class Thinking:
    def __init__(self, end: bytes, budget: int | None) -> None:
        self._end = end
        self._tokens_left = budget
        self._tail = b""

    @property
    def spent(self) -> bool:
        return self._tokens_left is not None and self._tokens_left <= 0

    @property
    def rest(self) -> bytes:
        """The part of the closing text that is still to be written."""
        begun = max(length for length in range(len(self._end)) if self._tail.endswith(self._end[:length]))
        return self._end[begun:]

    def overshoots(self, piece: bytes) -> bool:
        """Whether a piece would end the thinking and start the answer, unseen by the answer's grammar."""
        return bool((self._tail + piece).partition(self._end)[2].strip())

    def accept(self, piece: bytes) -> bool:
        """Say whether this piece ended the thinking."""
        text = self._tail + piece
        self._tail = text[-len(self._end) :]
        if self._tokens_left is not None:
            self._tokens_left -= 1
        return self._end in text
