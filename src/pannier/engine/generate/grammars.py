"""Holding an answer to a grammar, with llguidance."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pannier.engine.generate.ranking import Logits
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.schedule.cells import common_length
from pannier.errors import InvalidRequestError, RunnerError

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches
# An optional property takes four items, and a schema may have 5,000.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000)


class Grammar:
    """One answer's way through its grammar."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            raise InvalidRequestError(f"the schema cannot be compiled: {self._matcher.get_error()}")
        self._mask = np.empty((tokenizer.vocab_size + 31) // 32 * 4, np.uint8)
        # Drafts are tried on a copy, so that none can harm the answer. Both lists start where the two last agreed.
        self._scout: LLMatcher | None = None
        self._accepted: list[int] = []
        self._scouted: list[int] = []

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def restrict(self, logits: Logits) -> None:
        self._apply_mask(self._matcher, logits)
        self._check()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        if self._scout:
            self._accepted.append(token)

    def allows(self, draft: list[int]) -> bool:
        """Whether the answer may go on with these tokens, and not end with them."""
        return self._scout_after(draft) is not None

    def forced_after(self, draft: list[int]) -> list[int]:
        scout = self._scout_after(draft)
        return scout.compute_ff_tokens() if scout else []

    def restrict_after(self, draft: list[int], logits: Logits) -> None:
        if scout := self._scout_after(draft):
            self._apply_mask(scout, logits)

    def _scout_after(self, draft: list[int]) -> LLMatcher | None:
        scout = self._scout = self._scout or self._matcher.deep_copy()
        wanted = self._accepted + draft
        if wanted != self._scouted and not scout.is_error():
            kept = common_length(wanted, self._scouted)
            scout.rollback(len(self._scouted) - kept)
            kept += scout.try_consume_tokens(wanted[kept:])
            self._scouted = wanted[:kept]
        self._scouted, self._accepted = self._scouted[len(self._accepted) :], []
        return scout if self._scouted == draft and not scout.is_stopped() else None

    def _apply_mask(self, matcher: LLMatcher, logits: Logits) -> None:
        matcher.unsafe_compute_mask_ptr(self._mask.ctypes.data, self._mask.nbytes)
        banned = np.unpackbits(~self._mask, count=len(logits), bitorder="little")
        np.copyto(logits, np.float32("-inf"), where=banned.view(np.bool_))

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RunnerError(f"the answer cannot be held to its schema ({cause}); simplify the schema")


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Takes a second or two. Special tokens count as their spelling, so that grammars can be plain text."""
    endings = [token for token in range(vocabulary.size) if vocabulary.is_ending(token)] or [vocabulary.eos]
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    for token in endings:
        pieces[token] = _SPECIAL + pieces[token]
    vocabulary_address, tokenize_address = vocabulary.addresses
    tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
        tokens=pieces,
        vocab_ptr=vocabulary_address,
        tokenize_fptr=tokenize_address,
        eos_token=endings,
        slices=None,
    )
    return tokenizer
