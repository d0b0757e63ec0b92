"""Runs embedding models and rerankers: the passages of all requests, packed into shared batches."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import llama_cpp
import numpy as np

from pannier.engine.embed.lanes import LANE_TOKENS, Lanes, Rows
from pannier.engine.embed.packing import Backlog, Pick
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
    passages: list[Passage]
    rows: Rows
    unfinished: int


class _Span(NamedTuple):
    """What a batch reads of a passage. Only a causal model's long passages are not read whole."""

    pick: Pick
    start: int
    stop: int


class Embedder:
    def __init__(self, context: Context) -> None:
        model, shape = context.model, context.shape
        self._model, self._slots = model, shape.slots
        self._pooling = llama_cpp.llama_pooling_type(context.pointer)
        self.ranks = self._pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        self._width = 1 if self.ranks else llama_cpp.llama_model_n_embd_out(model)
        self._framing = _framing(model)
        self._lanes = Lanes(context, self._width)
        self._batch_tokens = min(llama_cpp.llama_n_ubatch(context.pointer), shape.max_outputs, shape.pool_tokens)
        self._packed_tokens = min(self._batch_tokens, CPU_PACKED_TOKENS) if context.on_host else self._batch_tokens
        can_continue = llama_cpp.llama_get_memory(context.pointer) and llama_cpp.llama_get_causal_attn(context.pointer)
        self._document_offset = token_types.document_offset(model) if self.ranks and not can_continue else None
        readable = shape.pool_tokens if can_continue else self._batch_tokens
        self.longest_tokens: int = min(readable, llama_cpp.llama_model_n_ctx_train(model))
        self._requests: dict[int, _Request] = {}
        self._backlog = Backlog()
        self._reading: dict[Future[Rows], list[_Span]] = {}
        self._alone: list[list[_Span]] = []  # batches for the main context, ahead of the backlog, the last first

    def tokenize(self, passages: Passages) -> list[Passage]:
        """Safe to call from another thread."""
        if self.ranks and passages.query is None:
            raise InvalidRequestError("this model is a reranker and gives no embeddings; use an embedding model")
        if not self.ranks and passages.query is not None:
            raise InvalidRequestError("this model gives embeddings and cannot rerank; use a reranker")
        return self._framing.frame(passages, min(passages.context_tokens, self.longest_tokens))

    def submit(self, request_id: int, passages: list[Passage]) -> None:
        rows = np.zeros((len(passages), self._width), np.float32)
        self._requests[request_id] = _Request(passages, rows, len(passages))
        self._backlog.add(request_id, (len(passage.tokens) for passage in passages))

    def cancel(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self._backlog.remove(request_id)
        kept = ([span for span in spans if span.pick.request != request_id] for spans in self._alone)
        self._alone = [spans for spans in kept if spans]

    def use_threads(self, count: int) -> None:
        self._lanes.threads = count

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._reading)

    def step(self) -> list[Outcome]:
        """Finish one batch, and return the requests that it finished or failed."""
        outcomes: list[Outcome] = []
        spans, rows = self._next_read()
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

    def _next_read(self) -> tuple[list[_Span], Rows]:
        """Keep the lanes busy, and wait for the first batch to be read."""
        lanes = self._lanes.count
        while self._backlog and not self._alone and len(self._reading) < lanes:
            spans = [self._span(pick) for pick in self._backlog.pack(self._packed_tokens, self._slots, lanes)]
            fits = len(self._passage(spans[0].pick).tokens) <= min(LANE_TOKENS, self._batch_tokens)
            if fits and lanes > 1 and (self._reading or self._backlog):
                self._reading[self._lanes.start(*self._inputs(spans))] = spans
            else:
                self._alone.append(spans)
        if self._reading:
            first = wait(self._reading, return_when=FIRST_COMPLETED).done.pop()
            return self._reading.pop(first), first.result()
        if self._alone:
            spans = self._alone.pop()
            return spans, self._lanes.read_alone(*self._inputs(spans))
        return [], np.empty((0, self._width), np.float32)

    def _apply(self, span: _Span, row: Rows) -> None:
        request, length = self._requests[span.pick.request], len(self._passage(span.pick).tokens)
        # llama.cpp pools only what one batch has read.
        if self._pooling == llama_cpp.LLAMA_POOLING_TYPE_MEAN:
            request.rows[span.pick.passage] += row * ((span.stop - span.start) / length)
        elif self._pooling != llama_cpp.LLAMA_POOLING_TYPE_CLS or span.start == 0:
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
        if (offset := self._document_offset) is None:
            return runs, None
        return runs, np.concatenate([token_types.embed(self._model, self._passage(s.pick), offset) for s in spans])


def _overflow(index: int) -> RunnerError:
    return RunnerError(
        f"the model's numbers overflowed on input {index}; "
        "set OLLAMA_FLASH_ATTENTION=0, or use a less quantized file of the model"
    )


def _framing(model: llama_cpp.llama_model_p) -> Framing:
    vocabulary = Vocabulary(model)
    vocab, around = vocabulary.pointer, vocabulary.tokenize("", add_special=True)
    opens = len(around) == 2 or llama_cpp.llama_vocab_get_add_bos(vocab)
    opening, closing = (around[:1], around[1:]) if opens else ([], around)
    # BERT has one [SEP] between the halves of a pair; RoBERTa's kin close the query and then separate it.
    doubled = llama_cpp.llama_vocab_get_add_sep(vocab) and (
        llama_cpp.llama_vocab_type(vocab) != llama_cpp.LLAMA_VOCAB_TYPE_WPM
    )
    template = llama_cpp.llama_model_chat_template(model, b"rerank")
    return Framing(
        vocabulary.tokenize,
        opening,
        closing,
        separator=closing + [llama_cpp.llama_vocab_sep(vocab)] * doubled,
        blank=max(vocabulary.eos, 0),
        template=template.decode(errors="replace") if template else None,
    )
