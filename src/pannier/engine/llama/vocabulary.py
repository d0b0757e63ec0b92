"""Text to tokens and back. Safe to use from any thread."""

import re
import unicodedata
from functools import cached_property
from typing import Literal

import numpy as np

from pannier.engine.llama.library import address, ffi, lib
from pannier.engine.llama.model import Model
from pannier.errors import InvalidRequestError

# llama.cpp ignores the first key for BPE, and for the second keeps only one part of a Hangul syllable.
_NORMAL_FORMS: dict[str, Literal["NFC", "NFD"]] = {
    "tokenizer.ggml.normalizer.nfc": "NFC",
    "tokenizer.ggml.normalizer.strip_accents": "NFD",
}
# Normalising is quadratic in a run of combining marks, so it is done a bounded run at a time.
_NON_ASCII_RUN = re.compile(r"[\0-\x7f]?[^\0-\x7f]{1,512}")


class Vocabulary:
    """A model's tokenizer. A special token that the model lacks is -1, whose piece is empty."""

    def __init__(self, model: Model) -> None:
        self.pointer = pointer = lib.llama_model_get_vocab(model.pointer)
        self.size = model.vocabulary_size
        self.bos: int = lib.llama_vocab_bos(pointer)
        self.eos: int = lib.llama_vocab_eos(pointer)
        self.separator: int = lib.llama_vocab_sep(pointer)
        self.adds_bos: bool = lib.llama_vocab_get_add_bos(pointer)
        self.adds_separator: bool = lib.llama_vocab_get_add_sep(pointer)
        self.is_word_piece: bool = lib.llama_vocab_type(pointer) == lib.LLAMA_VOCAB_TYPE_WPM
        self._form = next((form for key, form in _NORMAL_FORMS.items() if model.metadata(key) == "true"), None)
        self._pieces: dict[int, bytes] = {-1: b""}

    @property
    def addresses(self) -> tuple[int, int]:
        """Of llama.cpp's vocabulary and of llama_tokenize, for a library that calls it directly."""
        return address(self.pointer), address(lib.llama_tokenize)

    def tokenize(self, text: str, add_special: bool = False, *, parse_special: bool = True) -> list[int]:
        if (form := self._form) and not text.isascii():
            text = _NON_ASCII_RUN.sub(lambda run: unicodedata.normalize(form, run[0]), text)
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            tokens = np.empty(room, np.int32)
            into = ffi.from_buffer("int32_t[]", tokens)
            count = lib.llama_tokenize(self.pointer, data, len(data), into, room, add_special, parse_special)
            if count >= 0:
                break
            room = -count
        # A template may spell out the first token that the tokenizer adds too.
        doubled = add_special and count > 1 and tokens[0] == tokens[1] == self.bos
        found: list[int] = tokens[int(doubled and self.adds_bos) : count].tolist()
        return found

    def detokenize(self, tokens: list[int]) -> bytes:
        self.check(tokens)
        return b"".join(map(self.piece, tokens))

    def check(self, tokens: list[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise InvalidRequestError(
                f"token ids run from {min(tokens)} to {max(tokens)} but this model's are 0 to {self.size - 1}; "
                "use ids that the same model gave"
            )

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            buffer = ffi.new("char[]", 64)
            while (length := lib.llama_token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ffi.new("char[]", -length)
            self._pieces[token] = ffi.unpack(buffer, length)
        return self._pieces[token]

    def infill(self) -> tuple[str, ...]:
        getters = (lib.llama_vocab_fim_pre, lib.llama_vocab_fim_suf, lib.llama_vocab_fim_mid)
        pieces = tuple(self.piece(getter(self.pointer)).decode(errors="replace") for getter in getters)
        return pieces if all(pieces) else ()

    def is_ending(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self.pointer, token))

    def first_token_of(self, text: bytes) -> int:
        """The longest token that this text begins with."""
        starts = (text[:length] for length in range(len(text), 0, -1))
        return next((self._by_piece[start] for start in starts if start in self._by_piece), self.eos)

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self.piece(token): token for token in range(self.size)}
