"""Finds what can draft tokens for a model: its DRAFT, its own MTP head, or a much smaller model in the store."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from pannier.errors import PannierError
from pannier.planner.plan import MIB, DraftSource, Files
from pannier.store.header import Header, LazyArray, read_header, read_range
from pannier.store.model import StoredModel

ASSISTANTS = ("gemma4-assistant",)  # architectures that are nothing but a head
UNDRIVEN = {"eagle3": "EAGLE-3", "dflash": "DFlash"}  # by architecture
SMALLEST_TARGET_BYTES = 256 * MIB  # below it, a step is so short that no second model pays

_LARGEST_SHARE = 0.3  # of the model's bytes, which is about a draft's share of a step's time
_BEST_SHARE = 0.08
_LARGEST_PARAMETER_SHARE = 0.2
_MOST_ODD_TOKENS = 512  # in one family, sizes pad their vocabularies differently and rename reserved tokens
_TOKENS = "tokenizer.ggml.tokens"

Runnable = Callable[[StoredModel], Files]

log = logging.getLogger(__name__)


def attached(model: StoredModel, others: Callable[[], Iterable[StoredModel]], runnable: Runnable) -> Files:
    """The model's files, with its draft. A draft that is damaged or unsuited never keeps the model from running."""
    header = model.header  # before the model can be removed
    files, notes = runnable(model), []
    if _pools(header):
        return files
    if draft := model.draft:
        try:
            return replace(files, draft=_declared(model, draft, runnable))
        except PannierError as error:
            notes.append(f"The model's DRAFT is not used: {error}.")
    if any(name.startswith("mtp.") for name, *_ in header.tensors):  # Ollama's layout: the adapted copy tells
        header = read_header(files.weights)
    source = DraftSource("its MTP head", "own head") if _has_head(header) else None
    with suppress(PannierError):
        if not source and _bytes(model) >= SMALLEST_TARGET_BYTES:
            source = next(_found(model, others(), runnable), None)
    return replace(files, draft=source, notes=tuple(notes))


def _has_head(header: Header) -> bool:
    return any(name.endswith(".nextn.eh_proj.weight") for name, *_ in header.tensors)


def _declared(model: StoredModel, draft: StoredModel, runnable: Runnable) -> DraftSource:
    header = draft.header
    if kind := UNDRIVEN.get(header.architecture):
        raise PannierError(f"it is of the kind {kind}, which Pannier cannot drive")
    if not _same_vocabulary(model, draft):
        raise PannierError("its vocabulary is not the model's")
    has_layers = any(name.startswith("blk.0.") for name, *_ in header.tensors)
    if header.architecture in ASSISTANTS or (_has_head(header) and not has_layers):
        return DraftSource("its MTP file", "side head", runnable(draft))
    return DraftSource("its DRAFT model", "model", runnable(draft))


def _found(model: StoredModel, others: Iterable[StoredModel], runnable: Runnable) -> Iterator[DraftSource]:
    """The best first. Only the headers of small models are read."""
    size = _bytes(model)
    small = [other for other in others if 0 < _bytes(other) <= _LARGEST_SHARE * size]
    for other in sorted(small, key=lambda other: (abs(math.log(_bytes(other) / size / _BEST_SHARE)), other.name)):
        try:
            header = other.header
            lighter = header.parameter_count <= _LARGEST_PARAMETER_SHARE * model.header.parameter_count
            generates = not (_pools(header) or header.architecture in (*ASSISTANTS, *UNDRIVEN))
            if lighter and generates and _same_vocabulary(model, other):
                yield DraftSource(other.name, "model", replace(runnable(other), projector=None, adapters=()))
        except PannierError as error:
            log.debug("%s cannot be a draft: %s", other.name, error)


def _bytes(model: StoredModel) -> int:
    return sum(layer.size for layer in model.manifest.of_kind("model"))


def _pools(header: Header) -> bool:
    return bool(header.of_architecture("pooling_type"))


def _same_vocabulary(model: StoredModel, other: StoredModel) -> bool:
    lists = [each.header.metadata.get(_TOKENS) for each in (model, other)]
    sizes = [len(tokens) if isinstance(tokens, list | LazyArray) else 0 for tokens in lists]
    if not all(sizes) or max(sizes) - min(sizes) > _MOST_ODD_TOKENS:
        return False
    with other.reading("its weights"):
        if _stored_tokens(model) == _stored_tokens(other):  # far quicker than decoding them
            return True
        pairs = zip(model.header.array(_TOKENS), other.header.array(_TOKENS), strict=False)
        return sum(ours != theirs for ours, theirs in pairs) <= min(_MOST_ODD_TOKENS, min(sizes) // 100)


def _stored_tokens(model: StoredModel) -> bytes:
    field = model.header.fields[_TOKENS]
    return read_range(model.weights, field.start, field.end - field.start)
