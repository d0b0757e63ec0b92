"""The decoding of one request: turns rows of logits into its next tokens."""

from typing import TYPE_CHECKING

import numpy as np

from pannier.engine.generate.ngrams import NGrams
from pannier.engine.generate.ranking import Logits, top
from pannier.engine.generate.sampling import Draw, Guess, Sampler, log_softmax
from pannier.engine.generate.thinking import Thinking
from pannier.engine.ipc.protocol import Generate
from pannier.engine.ipc.work import Choice, Ending, Token
from pannier.engine.llama.ranker import RemoteRows
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.schedule.request import ScheduledRequest

if TYPE_CHECKING:
    from pannier.engine.generate.grammars import Grammar


class Decoding:
    def __init__(
        self, command: Generate, vocabulary: Vocabulary, grammar: Grammar | None, hit_rates: list[float]
    ) -> None:
        """An answer that another runner began goes on exactly as it would have."""
        self.job = job = command.job
        self.request = ScheduledRequest.of(command.id, job)
        self.ngrams = NGrams(job.prompt.tokens, hit_rates)
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._sampler = Sampler(job.sampling)
        self._thinking = Thinking(job.thinking_end.encode(), job.thinking_budget) if job.thinking_end else None
        self.shortlist = 0 if grammar or job.top_logprobs is not None else self._sampler.shortlist
        self.is_greedy = self._sampler.is_greedy
        self.written = 0
        for token in command.generated:
            self._accept(token)
            self.request.extend([token])

    @property
    def binding_grammar(self) -> Grammar | None:
        return None if self._thinking else self._grammar

    def draws(self, draft: list[int]) -> list[Draw]:
        """What is to be drawn from each row of a step, should the draft before it be right."""
        sampler, history = self._sampler, self.request.tokens
        return [(sampler, sampler.remembered(history, draft[:n]), self.written + n) for n in range(len(draft) + 1)]

    def sample(
        self, rows: Logits | RemoteRows, draft: list[int], drawn: list[int | None]
    ) -> tuple[list[Token], Ending | None]:
        """Sample a row, and the next for as long as the draft was right. So a draft never changes what is drawn.

        A row is not looked at if `drawn` has its token already.
        """
        tokens: list[Token] = []
        for index, token in enumerate(drawn):
            logprobs = None
            if self._thinking and self._thinking.spent:
                token = self._vocabulary.first_token_of(self._thinking.rest)
            if token is None or self.job.top_logprobs is not None:
                logits = rows[index]
                logprobs = None if self.job.top_logprobs is None else log_softmax(logits)
                token = self._choose(logits, draft[:index]) if token is None else token
            if self._vocabulary.is_ending(token):
                return tokens, "stop"
            self._accept(token)
            tokens.append(self._describe(token, logprobs))
            if self._grammar and not self._thinking and self._grammar.complete:
                return tokens, "stop"
            if index == len(draft) or token != draft[index]:
                break
        return tokens, "length" if len(tokens) == self.request.tokens_left else None

    def guess(self, logits: Logits, draft: list[int]) -> Guess | None:
        """The token that is likely to be drawn after a draft, going by a draft model's logits."""
        if missing := self._vocabulary.size - len(logits):  # vocabularies are padded to different sizes
            logits = np.pad(logits, (0, max(0, missing)), constant_values=-np.inf)[: self._vocabulary.size]
        if grammar := self.binding_grammar:
            grammar.restrict_after(draft, logits)
        history = self._sampler.remembered(self.request.tokens, draft)
        return self._sampler.guess(logits, history, self.written + len(draft))

    def allows(self, draft: list[int], token: int) -> bool:
        """Whether the answer could go on after a draft and this token."""
        grammar = self.binding_grammar
        return not self._vocabulary.is_ending(token) and (grammar is None or grammar.allows([*draft, token]))

    def _choose(self, logits: Logits, accepted: list[int]) -> int:
        thinking, vocabulary = self._thinking, self._vocabulary
        if grammar := self.binding_grammar:
            grammar.restrict(logits)
        token = self._sampler.sample(logits, self._sampler.remembered(self.request.tokens, accepted), self.written)
        if thinking and self._grammar and (vocabulary.is_ending(token) or thinking.overshoots(vocabulary.piece(token))):
            return vocabulary.first_token_of(thinking.rest)
        return token

    def _accept(self, token: int) -> None:
        self.written += 1
        self.ngrams.accept(token)
        if self._thinking:
            if self._thinking.accept(self._vocabulary.piece(token)):
                self._thinking = None
        elif self._grammar:
            self._grammar.accept(token)

    def _describe(self, token: int, logprobs: Logits | None) -> Token:
        piece = self._vocabulary.piece
        if logprobs is None:
            return Token(token, piece(token))
        best = top(logprobs, self.job.top_logprobs).tolist() if self.job.top_logprobs else []
        choices = [Choice(piece(other), float(logprobs[other])) for other in best]
        return Token(token, piece(token), float(logprobs[token]), choices)
