"""Runs embedding models and rerankers: the passages of all requests, packed into shared batches."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pannier.engine.embed.backlog import Backlog, Pick
from pannier.engine.embed.lanes import LANE_TOKENS, Lanes, Rows
from pannier.engine.embed.passages import Framing, Passage
from pannier.engine.ipc.work import Passages, Vectors
from pannier.engine.llama import token_types
from pannier.engine.llama.batch import Run
from pannier.engine.llama.context import Context
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.errors import InvalidRequestError, PannierError, RunnerError

# The tokens packed into one batch on the CPU. Packing spreads a batch's fixed cost, but the attention mask is
# quadratic in the whole batch and large activations fall out of the cache. A GPU gets all that the plan allows.
CPU_PACKED_TOKENS = 256

Outcome = tuple[int, Vectors | PannierError]


@dataclass(slots=True)
class _Request:
    """One client's passages, and their rows so far."""

    passages: list[Passage]
    rows: Rows
    unfinished: int


class _Span(NamedTuple):
    """What a batch prefills of a passage. Only a causal model's long passages come in several chunks."""

    pick: Pick
    start: int
    stop: int


class Embedder:
    """The loop of a model that pools: it takes passages, and `step` gives their rows."""

    def __init__(self, context: Context) -> None:
        model, shape, vocabulary = context.model, context.shape, Vocabulary(context.model)
        self._slots, self._pooling = shape.slots, context.pooling
        self.ranks = self._pooling == "rank"
        self._width = 1 if self.ranks else model.output_width
        self._framing = _framing(vocabulary, model.template("rerank"))
        self._lanes = Lanes(context, self._width)
        self._batch_tokens = min(context.batch_tokens, shape.max_outputs, shape.pool_tokens)
        self._packed_tokens = min(self._batch_tokens, CPU_PACKED_TOKENS) if model.on_host else self._batch_tokens
        # RoBERTa's kin, which have other tokenizers, give both halves of a pair one type.
        is_bert = vocabulary.is_word_piece and not context.causal
        self._token_types = token_types.read(model) if self.ranks and is_bert else None
        self.longest_tokens = min(shape.pool_tokens if context.causal else self._batch_tokens, model.trained_tokens)
        self._requests: dict[int, _Request] = {}
        self._backlog = Backlog()
        self._running: dict[Future[Rows], list[_Span]] = {}
        self._alone: list[list[_Span]] = []  # batches for the main context, ahead of the backlog, the last first

    def tokenize(self, passages: Passages) -> list[Passage]:
        """Safe to call from another thread."""
        if self.ranks and passages.query is None:
            raise InvalidRequestError("this model is a reranker and gives no embeddings; use an embedding model")
        if not self.ranks and passages.query is not None:
            raise InvalidRequestError("this model gives embeddings and cannot rerank; use a reranker")
        return self._framing.frame(passages, min(passages.context_tokens, self.longest_tokens))

    def submit(self, request_id: int, passages: list[Passage], client: str = "", yields: bool = False) -> None:
        rows = np.zeros((len(passages), self._width), np.float32)
        self._requests[request_id] = _Request(passages, rows, len(passages))
        self._backlog.add(request_id, (len(passage.tokens) for passage in passages), client, yields)

    def cancel(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self._backlog.remove(request_id)
        kept = ([span for span in spans if span.pick.request != request_id] for spans in self._alone)
        self._alone = [spans for spans in kept if spans]

    def use_threads(self, count: int) -> None:
        self._lanes.threads = count

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._running)

    def step(self) -> list[Outcome]:
        """Finish one batch, and return the requests that it finished or failed."""
        outcomes: list[Outcome] = []
        spans, rows = self._next_finished()
        wanted = [(span, row) for span, row in zip(spans, rows, strict=True) if span.pick.request in self._requests]
        if np.isfinite(rows).all():
            for span, row in wanted:
                self._apply(span, row)
        elif len(spans) > 1:  # one passage's NaN spreads to the whole batch, so find whose it is
            self._alone += [[span] for span, _ in wanted]
        elif wanted:
            self.cancel(spans[0].pick.request)
            outcomes.append((spans[0].pick.request, _overflow(spans[0].pick.passage)))
        for request_id in [key for key, request in self._requests.items() if not request.unfinished]:
            request = self._requests.pop(request_id)
            token_count = sum(len(passage.tokens) for passage in request.passages)
            outcomes.append((request_id, Vectors(request.rows.tobytes(), self._width, token_count)))
        return outcomes

    def _passage(self, pick: Pick) -> Passage:
        return self._requests[pick.request].passages[pick.passage]

    def _span(self, pick: Pick, start: int = 0) -> _Span:
        return _Span(pick, start, min(len(self._passage(pick).tokens), start + self._batch_tokens))

    def _next_finished(self) -> tuple[list[_Span], Rows]:
        """Keep the lanes busy, and wait for the first batch to finish."""
        lanes = self._lanes.count
        while self._backlog and not self._alone and len(self._running) < lanes:
            spans = [self._span(pick) for pick in self._backlog.pack(self._packed_tokens, self._slots, lanes)]
            fits = len(self._passage(spans[0].pick).tokens) <= min(LANE_TOKENS, self._batch_tokens)
            if fits and lanes > 1 and (self._running or self._backlog):
                self._running[self._lanes.start(*self._inputs(spans))] = spans
            else:
                self._alone.append(spans)
        if self._running:
            first = wait(self._running, return_when=FIRST_COMPLETED).done.pop()
            return self._running.pop(first), first.result()
        if self._alone:
            spans = self._alone.pop()
            return spans, self._lanes.prefill_alone(*self._inputs(spans))
        return [], np.empty((0, self._width), np.float32)

    def _apply(self, span: _Span, row: Rows) -> None:
        request, length = self._requests[span.pick.request], len(self._passage(span.pick).tokens)
        # llama.cpp pools only what one batch holds.
        if self._pooling == "mean":
            request.rows[span.pick.passage] += row * ((span.stop - span.start) / length)
        elif self._pooling != "first" or span.start == 0:
            request.rows[span.pick.passage] = row
        if span.stop < length:
            self._alone.append([self._span(span.pick, span.stop)])
        else:
            request.unfinished -= 1

    def _inputs(self, spans: list[_Span]) -> tuple[list[Run], Rows | None]:
        runs = [
            (self._passage(pick).tokens[start:stop], start, slot, stop - start)
            for slot, (pick, start, stop) in enumerate(spans)
        ]
        if (types := self._token_types) is None:
            return runs, None
        return runs, np.concatenate([types.embed(*self._passage(span.pick)) for span in spans])


def _overflow(index: int) -> RunnerError:
    return RunnerError(
        f"the model's numbers overflowed on input {index}; "
        "set OLLAMA_FLASH_ATTENTION=0, or use a less quantized file of the model"
    )


def _framing(vocabulary: Vocabulary, template: str | None) -> Framing:
    around = vocabulary.tokenize("", add_special=True)
    opening, closing = (around[:1], around[1:]) if len(around) == 2 or vocabulary.adds_bos else ([], around)
    # BERT has one [SEP] between the halves of a pair; RoBERTa's kin close the query and then separate it.
    doubled = vocabulary.adds_separator and not vocabulary.is_word_piece
    separator = closing + [vocabulary.separator] * doubled
    return Framing(vocabulary.tokenize, opening, closing, separator, blank=max(vocabulary.eos, 0), template=template)
