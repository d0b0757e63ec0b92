"""Text to tokens and back. Safe to use from any thread."""

import ctypes
import re
import unicodedata
from functools import cached_property
from typing import Literal

import llama_cpp
import numpy as np

from pannier.errors import InvalidRequestError

# llama.cpp ignores the first key for BPE, and for the second keeps only one part of a Hangul syllable.
_NORMAL_FORMS: dict[bytes, Literal["NFC", "NFD"]] = {
    b"tokenizer.ggml.normalizer.nfc": "NFC",
    b"tokenizer.ggml.normalizer.strip_accents": "NFD",
}
# Normalising is quadratic in a run of combining marks, so it is done a bounded run at a time.
_NON_ASCII_RUN = re.compile(r"[\0-\x7f]?[^\0-\x7f]{1,512}")


class Vocabulary:
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        pointer = llama_cpp.llama_model_get_vocab(model)
        assert pointer
        self.pointer = pointer
        self.size = llama_cpp.llama_vocab_n_tokens(pointer)
        self.bos = llama_cpp.llama_vocab_bos(pointer)
        self.eos = llama_cpp.llama_vocab_eos(pointer)
        self._form = next((form for key, form in _NORMAL_FORMS.items() if _is_set(model, key)), None)
        self._pieces: dict[int, bytes] = {llama_cpp.LLAMA_TOKEN_NULL: b""}

    def tokenize(self, text: str, add_special: bool = False, *, parse_special: bool = True) -> list[int]:
        if (form := self._form) and not text.isascii():
            text = _NON_ASCII_RUN.sub(lambda run: unicodedata.normalize(form, run[0]), text)
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            tokens = np.empty(room, np.int32)
            into = tokens.ctypes.data_as(llama_cpp.llama_token_p)
            count = llama_cpp.llama_tokenize(self.pointer, data, len(data), into, room, add_special, parse_special)
            if count >= 0:
                break
            room = -count
        # A template may spell out the first token that the tokenizer adds too.
        doubled = add_special and count > 1 and tokens[0] == tokens[1] == self.bos
        found: list[int] = tokens[int(doubled and llama_cpp.llama_vocab_get_add_bos(self.pointer)) : count].tolist()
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
            buffer = ctypes.create_string_buffer(64)
            while (length := llama_cpp.llama_token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-length)
            self._pieces[token] = buffer.raw[:length]
        return self._pieces[token]

    def infill(self) -> tuple[str, ...]:
        getters = (llama_cpp.llama_vocab_fim_pre, llama_cpp.llama_vocab_fim_suf, llama_cpp.llama_vocab_fim_mid)
        pieces = tuple(self.piece(getter(self.pointer)).decode(errors="replace") for getter in getters)
        return pieces if all(pieces) else ()

    def is_ending(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.pointer, token))

    def first_token_of(self, text: bytes) -> int:
        """The longest token that this text begins with."""
        starts = (text[:length] for length in range(len(text), 0, -1))
        return next((self._by_piece[start] for start in starts if start in self._by_piece), self.eos)

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self.piece(token): token for token in range(self.size)}


def _is_set(model: llama_cpp.llama_model_p, key: bytes) -> bool:
    value = ctypes.create_string_buffer(8)
    llama_cpp.llama_model_meta_val_str(model, key, value, len(value))
    return value.value == b"true"
