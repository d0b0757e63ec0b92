"""The decoding of one request: turns rows of logits into its next tokens."""

from typing import TYPE_CHECKING

from pannier.engine.generate.ranking import Ids, Logits, top
from pannier.engine.generate.sampling import Sampler, log_softmax
from pannier.engine.generate.speculation import Drafter
from pannier.engine.generate.thinking import Thinking
from pannier.engine.ipc.protocol import Generate
from pannier.engine.ipc.work import Choice, Ending, Token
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
        self.drafter = Drafter(job.prompt.tokens, hit_rates)
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._sampler = Sampler(job.sampling)
        self._thinking = Thinking(job.thinking_end.encode(), job.thinking_budget) if job.thinking_end else None
        self.shortlist = 0 if grammar else self._sampler.shortlist
        self._length = 0
        for token in command.generated:
            self._accept(token)
            self.request.extend([token])

    def sample(self, rows: Logits, draft: list[int], ranked: list[Ids]) -> tuple[list[Token], Ending | None]:
        """Sample a row, and the next for as long as the draft was right. So a draft never changes what is drawn."""
        tokens: list[Token] = []
        history = self.request.tokens
        for index, logits in enumerate(rows):
            logprobs = None if self.job.top_logprobs is None else log_softmax(logits)
            token = self._choose(logits, history, ranked[index] if ranked and self.shortlist else None)
            if self._vocabulary.is_ending(token):
                return tokens, "stop"
            self._accept(token)
            tokens.append(self._describe(token, logprobs))
            if self._grammar and not self._thinking and self._grammar.complete:
                return tokens, "stop"
            if index == len(draft) or token != draft[index]:
                break
            history = self._sampler.remembered(history, token)
        return tokens, "length" if len(tokens) == self.request.tokens_left else None

    def _choose(self, logits: Logits, history: list[int], ranked: Ids | None) -> int:
        thinking, vocabulary = self._thinking, self._vocabulary
        if thinking and thinking.spent:
            return vocabulary.first_token_of(thinking.rest)
        if self._grammar and not thinking:
            self._grammar.restrict(logits)
        token = self._sampler.sample(logits, history, self._length, ranked)
        if thinking and self._grammar and (vocabulary.is_ending(token) or thinking.overshoots(vocabulary.piece(token))):
            return vocabulary.first_token_of(thinking.rest)
        return token

    def _accept(self, token: int) -> None:
        self._length += 1
        self.drafter.accept(token)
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
