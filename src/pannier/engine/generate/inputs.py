"""Makes requests ready for the loop, on side threads: the slow parts here must not hold up a step."""

import threading
from typing import TYPE_CHECKING

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.speculation import first_rates
from pannier.engine.ipc.protocol import Generate, Tokenize
from pannier.engine.ipc.work import Image, Prompt
from pannier.engine.llama.vision import Vision
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.schedule.cells import common_length, is_image, text_only
from pannier.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from pannier.engine.generate.grammars import Grammar


class Inputs:
    def __init__(self, vocabulary: Vocabulary, vision: Vision | None) -> None:
        self._vocabulary = vocabulary
        self._vision = vision
        self._hit_rates = first_rates()
        self._grammar_tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()

    def prompt(self, command: Tokenize) -> Prompt:
        tokens: list[int] = []
        marks: list[int] = []
        offset = 0
        for index, part in enumerate(["", *command.parts] if _opens_with_image(command) else command.parts):
            if isinstance(part, Image):
                tokens += self._image_cells(part)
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

    def answer(self, command: Generate) -> Decoding:
        job = command.job
        if not job.prompt.tokens or is_image(job.prompt.tokens[-1]):
            raise InvalidRequestError("the prompt is empty or ends with an image; end it with text")
        self._vocabulary.check(text_only(job.prompt.tokens) + list(job.sampling.logit_bias))
        grammar = self._grammar(job.grammar) if job.grammar else None
        return Decoding(command, self._vocabulary, grammar, self._hit_rates)

    def _image_cells(self, image: Image) -> list[int]:
        if self._vision is None:
            raise InvalidRequestError("this model cannot see images; use a vision model")
        return self._vision.cells(image)

    def _grammar(self, source: str) -> "Grammar":
        from pannier.engine.generate.grammars import Grammar, grammar_tokenizer

        with self._building:
            self._grammar_tokenizer = self._grammar_tokenizer or grammar_tokenizer(self._vocabulary)
        return Grammar(self._grammar_tokenizer, source)


def _opens_with_image(command: Tokenize) -> bool:
    return bool(command.parts) and isinstance(command.parts[0], Image)
