"""Runs embedding models and rerankers: the passages of all requests, packed into shared batches."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pannier.engine import loading, token_types
from pannier.engine.batch import Batch
from pannier.engine.context import check
from pannier.engine.packing import Backlog, Pick
from pannier.engine.passages import Framing, Passage
from pannier.engine.vocabulary import Vocabulary
from pannier.engine.work import Passages, Vectors
from pannier.errors import InvalidRequestError, PannierError, RunnerError
from pannier.planner.plan import HOST, Shape

# The tokens packed into one batch on the CPU. Packing spreads a batch's fixed cost, but the attention mask is
# quadratic in the whole batch and large activations fall out of the cache. A GPU gets all that the plan allows.
CPU_PACKED_TOKENS = 256

Outcome = tuple[int, Vectors | PannierError]


@dataclass(slots=True)
class _Request:
    passages: list[Passage]
    rows: NDArray[np.float32]
    unfinished: int


class _Span(NamedTuple):
    """What a batch reads of a passage. Only a causal model's long passages are not read whole."""

    pick: Pick
    start: int
    stop: int


class Embedder:
    def __init__(self, model: llama_cpp.llama_model_p, context: llama_cpp.llama_context_p, shape: Shape) -> None:
        self._model, self._context, self._slots = model, context, shape.slots
        self._memory = llama_cpp.llama_get_memory(context)
        self._pooling = llama_cpp.llama_pooling_type(context)
        self.ranks = self._pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        self._width = 1 if self.ranks else llama_cpp.llama_model_n_embd_out(model)
        self._framing = _framing(model)
        self._batch_tokens = min(llama_cpp.llama_n_ubatch(context), shape.max_outputs, shape.pool_tokens)
        self._batch = Batch(self._batch_tokens)
        on_host = set(loading.allocated(context)) == {HOST}
        self._packed_tokens = min(self._batch_tokens, CPU_PACKED_TOKENS) if on_host else self._batch_tokens
        can_continue = self._memory and llama_cpp.llama_get_causal_attn(context)
        self._document_offset = token_types.document_offset(model) if self.ranks and not can_continue else None
        readable = shape.pool_tokens if can_continue else self._batch_tokens
        self.longest_tokens: int = min(readable, llama_cpp.llama_model_n_ctx_train(model))
        self._requests: dict[int, _Request] = {}
        self._backlog = Backlog()
        self._alone: list[_Span] = []  # to be read before the backlog, one to a batch, the last first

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
        self._alone = [span for span in self._alone if span.pick.request != request_id]

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[Outcome]:
        """Run one batch, and return the requests that it finished or failed."""
        outcomes: list[Outcome] = []
        if spans := self._next_spans():
            rows = self._run(spans)
            if np.isfinite(rows).all():
                for span, row in zip(spans, rows, strict=True):
                    self._apply(span, row)
            elif len(spans) > 1:
                self._alone += spans  # one passage's NaN spreads to the whole batch, so find whose it is
            else:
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

    def _next_spans(self) -> list[_Span]:
        if self._alone:
            return [self._alone.pop()]
        picks = self._backlog.pack(self._packed_tokens, self._slots) if self._backlog else []
        return [self._span(pick) for pick in picks]

    def _apply(self, span: _Span, row: NDArray[np.float32]) -> None:
        request, length = self._requests[span.pick.request], len(self._passage(span.pick).tokens)
        # llama.cpp pools only what one batch has read.
        if self._pooling == llama_cpp.LLAMA_POOLING_TYPE_MEAN:
            request.rows[span.pick.passage] += row * ((span.stop - span.start) / length)
        elif self._pooling != llama_cpp.LLAMA_POOLING_TYPE_CLS or span.start == 0:
            request.rows[span.pick.passage] = row
        if span.stop < length:
            self._alone.append(self._span(span.pick, span.stop))
        else:
            request.unfinished -= 1

    def _run(self, spans: Sequence[_Span]) -> NDArray[np.float32]:
        """Read the spans, each as a sequence of its own, and return their pooled rows."""
        runs = [
            (self._passage(pick).tokens[start:stop], start, slot, stop - start)
            for slot, (pick, start, stop) in enumerate(spans)
        ]
        self._batch.fill(runs)
        batch = self._batch.native
        if (offset := self._document_offset) is not None:
            typed = [token_types.embed(self._model, self._passage(span.pick), offset) for span in spans]
            batch = self._batch.with_embeddings(np.concatenate(typed))
        if self._memory and spans[0].start == 0:
            llama_cpp.llama_memory_clear(self._memory, False)
        check(llama_cpp.llama_decode(self._context, batch))
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, sequence) for sequence in range(len(spans)))
        data = b"".join(ctypes.string_at(row, 4 * self._width) for row in pooled)
        return np.frombuffer(data, np.float32).reshape(len(spans), self._width)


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
