"""Makes requests ready for the loop, on side threads: the slow parts here must not hold up a step."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ngrams import first_rates
from pannier.engine.ipc.protocol import Generate, Tokenize
from pannier.engine.ipc.work import Media, Prompt
from pannier.engine.llama.encoder import Encoder
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.schedule.cells import common_length, is_media, text_only
from pannier.errors import InvalidRequestError, PromptTooLongError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from pannier.engine.generate.grammars import Grammar

_PIECE_CHARS = 1 << 16
_SEAM_TOKENS = 64  # far more than a cut between two pieces adds


class Inputs:
    def __init__(self, vocabulary: Vocabulary, encoder: Encoder | None) -> None:
        self._vocabulary = vocabulary
        self._encoder = encoder
        self._hit_rates = first_rates()
        self._grammar_tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()

    def prompt(self, command: Tokenize, go_on: Callable[[], None]) -> Prompt:
        """`go_on` is called before each long piece of work, and may raise."""
        self._check_length(command, go_on)
        tokens: list[int] = []
        marks: list[int] = []
        offset = 0
        for index, part in enumerate(["", *command.parts] if _opens_with_media(command) else command.parts):
            if isinstance(part, Media):
                tokens += self._media_cells(part)
                continue
            special = command.add_special and index == 0
            whole = self._vocabulary.tokenize(part, special)
            for mark in command.marks:
                if offset < mark <= offset + len(part):
                    head = self._vocabulary.tokenize(part[: mark - offset], special)
                    marks.append(len(tokens) + common_length(head, whole))
            tokens += whole
            offset += len(part)
        return Prompt(tokens, marks)

    def decoding(self, command: Generate) -> Decoding:
        job = command.job
        if not job.prompt.tokens or is_media(job.prompt.tokens[-1]):
            raise InvalidRequestError("the prompt is empty or ends with an image or audio; end it with text")
        if self._encoder and job.prompt.media:
            self._encoder.check_made_here(job.prompt.tokens, job.prompt.media)
        self._vocabulary.check(text_only(job.prompt.tokens) + list(job.sampling.logit_bias))
        grammar = self._grammar(job.grammar) if job.grammar else None
        return Decoding(command, self._vocabulary, grammar, self._hit_rates)

    def _check_length(self, command: Tokenize, go_on: Callable[[], None]) -> None:
        """Count a long text in pieces, which can be cancelled, and which stop once it is sure not to fit."""
        texts = [part for part in command.parts if isinstance(part, str)]
        if sum(map(len, texts)) < 4 * _PIECE_CHARS:
            return
        count = 0
        for piece in (text[at : at + _PIECE_CHARS] for text in texts for at in range(0, len(text), _PIECE_CHARS)):
            go_on()
            if command.most_tokens is None:
                return
            count += len(self._vocabulary.tokenize(piece)) - _SEAM_TOKENS
            if count > command.most_tokens:
                raise PromptTooLongError(f"more than {count} tokens")

    def _media_cells(self, media: Media) -> list[int]:
        if self._encoder is None:
            raise InvalidRequestError("this model has no projector for images or audio; use a model that has one")
        return self._encoder.cells(media)

    def _grammar(self, source: str) -> Grammar:
        from pannier.engine.generate.grammars import Grammar, grammar_tokenizer

        with self._building:
            self._grammar_tokenizer = self._grammar_tokenizer or grammar_tokenizer(self._vocabulary)
        return Grammar(self._grammar_tokenizer, source)


def _opens_with_media(command: Tokenize) -> bool:
    return bool(command.parts) and isinstance(command.parts[0], Media)
