"""Texts, or a query with each of its documents, as the tokens that an embedding model or a reranker expects."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pannier.engine.ipc.work import Passages
from pannier.errors import InvalidRequestError, PromptTooLongError

_PLACEHOLDER = re.compile(r"( ?\{query\}| ?\{document\})")


class Passage(NamedTuple):
    tokens: list[int]
    document_start: int = 0  # of a pair


class Tokenize(Protocol):
    def __call__(self, text: str, *, parse_special: bool) -> list[int]: ...


@dataclass(frozen=True, slots=True)
class Framing:
    """What one model puts around texts. Cutting a text never touches it."""

    tokenize: Tokenize
    opening: list[int]
    closing: list[int]
    separator: list[int]  # between a query and a document
    blank: int  # stands for an empty text that nothing frames
    template: str | None = None  # with {query} and {document}; a pair then has no other framing

    def frame(self, passages: Passages, limit: int) -> list[Passage]:
        """Frame each text in at most `limit` tokens."""
        if passages.query is None:
            frame = self._single(limit)
        elif self.template is None:
            frame = self._pair(passages.query, limit)
        else:
            frame = self._templated(self.template, passages.query, limit)
        framed = []
        for index, text in enumerate(passages.texts):
            passage, length = frame(text)
            if length > limit and not passages.truncate:
                raise PromptTooLongError(
                    f"the input length exceeds the context length: input {index} has at least {length} tokens "
                    f"and {limit} fit; shorten it or allow truncation"
                )
            framed.append(passage)
        return framed

    # Each of these returns a function from a text to its passage and the length that it had before any cut.

    def _single(self, limit: int) -> Callable[[str], tuple[Passage, int]]:
        overhead = len(self.opening) + len(self.closing)
        room = _room(limit, overhead, texts=1)

        def frame(text: str) -> tuple[Passage, int]:
            tokens = self._head(text, limit, parse_special=True)
            return Passage(self.opening + tokens[:room] + self.closing or [self.blank]), overhead + len(tokens)

        return frame

    def _pair(self, query: str, limit: int) -> Callable[[str], tuple[Passage, int]]:
        overhead = len(self.opening) + len(self.separator) + len(self.closing)
        room, asked = _room(limit, overhead, texts=2), self._head(query, limit)

        def frame(text: str) -> tuple[Passage, int]:
            document = self._head(text, limit)
            kept_query, kept_document = share(room, asked, document)
            first = self.opening + kept_query + self.separator
            tokens = first + kept_document + self.closing or [self.blank]
            return Passage(tokens, len(first)), overhead + len(asked) + len(document)

        return frame

    def _templated(self, template: str, query: str, limit: int) -> Callable[[str], tuple[Passage, int]]:
        parts = _PLACEHOLDER.split(template)
        if sorted(part.strip() for part in parts[1::2]) != ["{document}", "{query}"]:
            raise InvalidRequestError("this model's rerank template must have {query} and {document} once each")
        before, between, after = (self.tokenize(part, parse_special=True) for part in parts[::2])
        overhead = len(before) + len(between) + len(after)
        room = _room(limit, overhead, texts=2)

        def frame(text: str) -> tuple[Passage, int]:
            texts = [part.format(query=query, document=text) for part in parts[1::2]]
            first, second = (self._head(each, limit) for each in texts)
            length = overhead + len(first) + len(second)
            if length <= limit and [self.tokenize(each, parse_special=True) for each in texts] == [first, second]:
                # No text poses as a special token, so all can be read as one, and tokens span the seams as in training.
                whole = self.tokenize(parts[0] + texts[0] + parts[2] + texts[1] + parts[4], parse_special=True)
                if 0 < len(whole) <= limit:
                    return Passage(whole), len(whole)
            first, second = share(room, first, second)
            return Passage(before + first + between + second + after or [self.blank]), length

        return frame

    def _head(self, text: str, limit: int, *, parse_special: bool = False) -> list[int]:
        """The tokens of a text, or of enough of it that its unread rest cannot change the first `limit`."""
        characters = 16 * limit
        while True:
            tokens = self.tokenize(text[:characters], parse_special=parse_special)
            if characters >= len(text) or len(tokens) > 2 * limit:
                return tokens
            characters *= 4


def share(room: int, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
    """Cut the ends of two texts to fit together, the longer one first, as cross-encoders were trained."""
    half = (room + (len(first) > len(second))) // 2
    first = first[: max(half, room - len(second))]
    return first, second[: room - len(first)]


def _room(limit: int, overhead: int, texts: int) -> int:
    if limit < overhead + texts:
        raise InvalidRequestError(
            f"a context of {limit} tokens leaves no room beside the {overhead} that this model adds; raise num_ctx"
        )
    return limit - overhead
