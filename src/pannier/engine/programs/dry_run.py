"""The child that measures. llama.cpp builds the real model, cache and graphs, and allocates none of them."""

import bisect
import ctypes
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int32, c_uint32, c_void_p

import llama_cpp
import msgspec
from llama_cpp import mtmd_cpp

from pannier.engine.ipc import dry_runs
from pannier.engine.ipc.dry_runs import AskAccepts, AskSurvey, AskTraits, AskUsage, Question, Reply
from pannier.engine.llama import ggml, loading, native
from pannier.engine.llama.stand_ins import StandIn
from pannier.errors import RunnerError
from pannier.planner.blame import cause
from pannier.planner.costs import Layer, Projector, Survey, Traits, Usage
from pannier.planner.plan import HOST, ContextShape, Files, Placement

_SURVEYOR = f"{dry_runs.CARD_STAND_IN}0"
_SMALL = ContextShape(pool_tokens=256, slots=1, batch_tokens=32, max_outputs=32)
_WEIGHT = re.compile(r"blk\.(\d+)\.")
_CACHE = re.compile(r"_l(\d+)$")


class _ProjectorUsage(ctypes.Structure):
    _fields_ = [("by_device", native.Map), ("image_max_tokens", c_int), ("non_causal", c_bool)]


_projector_usage = ggml.function(
    "mtmd", "_Z21mtmd_get_memory_usagePKc19mtmd_context_params", _ProjectorUsage, c_char_p, mtmd_cpp.mtmd_context_params
)
_prediction_layers = ggml.function("llama", "llama_model_n_layer_nextn", c_int32, c_void_p)
_is_causal = ggml.function("llama", "llama_get_causal_attn", c_bool, c_void_p)
_rollback_tokens = ggml.function("llama", "llama_n_rs_seq", c_uint32, c_void_p)


class Measurer:
    """Answers questions about one model, keeping it loaded for as long as the placement stays the same."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._stand_ins: dict[str, StandIn] = {}
        self._loaded: tuple[Placement, llama_cpp.llama_model_p] | None = None

    def answer(self, question: Question) -> object:
        match question:
            case AskTraits():
                return self._traits()
            case AskAccepts(cache_type):
                return self._accepts(cache_type)
            case AskSurvey(shape):
                return self._survey(shape)
            case AskUsage(placement, shape):
                with self._context(placement, shape) as context:
                    return loading.allocated(context)

    def _traits(self) -> Traits:
        model = self._model(Placement())
        pooling = loading.is_pooling(model)
        recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        with self._context(Placement(), msgspec.structs.replace(_SMALL, rollback_tokens=1)) as context:
            causal = bool(llama_cpp.llama_get_memory(context)) and _is_causal(context)
            can_roll_back = _rollback_tokens(context) > 0
        row = (vocabulary if causal else 0) + (llama_cpp.llama_model_n_embd(model) if pooling else 0)
        return Traits(
            layer_count=_layer_count(model),
            trained_tokens=llama_cpp.llama_model_n_ctx_train(model),
            output_row_bytes=4 * row,
            costly_slots=recurrent or llama_cpp.llama_model_n_swa(model) > 0,
            can_roll_back=can_roll_back and not pooling,
            pooling=pooling,
            causal=causal,
            projector=measure_projector(self._files.projector) if self._files.projector else None,
        )

    def _accepts(self, cache_type: str) -> bool:
        try:
            with self._context(Placement(), msgspec.structs.replace(_SMALL, cache_type=cache_type)):
                return True
        except RunnerError:
            return False

    def _survey(self, shape: ContextShape) -> Survey:
        count = _layer_count(self._loaded[1] if self._loaded else self._model(Placement()))
        placement = Placement(layers=((_SURVEYOR, count),))
        with self._context(placement, shape) as context, self._stand_ins[_SURVEYOR].itemised() as tensors:
            usage = loading.allocated(context)
        whole = Usage(*usage[_SURVEYOR])
        return Survey(_layers(tensors, whole, count), whole.compute, Usage(*usage[HOST]))

    @contextmanager
    def _context(self, placement: Placement, shape: ContextShape) -> Iterator[llama_cpp.llama_context_p]:
        context = loading.new_context(self._model(placement), shape, threads=1)
        try:
            yield context
        finally:
            llama_cpp.llama_free(context)

    def _model(self, placement: Placement) -> llama_cpp.llama_model_p:
        if self._loaded and self._loaded[0] != placement:
            llama_cpp.llama_model_free(self._loaded[1])
            self._loaded = None
        if self._loaded is None:
            native.start()
            for name in placement.device_ids:
                if name.startswith((dry_runs.CARD_STAND_IN, dry_runs.WORKER_STAND_IN)) and name not in self._stand_ins:
                    self._stand_ins[name] = StandIn(name, local=name.startswith(dry_runs.CARD_STAND_IN))
                    native.substitute(name, self._stand_ins[name].address)
            self._loaded = placement, loading.load_model(self._files, placement, dry=True)
        return self._loaded[1]


def _layer_count(model: llama_cpp.llama_model_p) -> int:
    return int(llama_cpp.llama_model_n_layer(model) + _prediction_layers(model)) + 1


def _layers(tensors: list[tuple[str, int]], whole: Usage, count: int) -> tuple[Layer, ...]:
    """Share the tensors out by the layer in their names. Whatever names none goes with the output layer."""
    weights, experts, cache = Counter[int](), Counter[int](), Counter[int]()
    for name, size in tensors:
        if match := _WEIGHT.match(name):
            (experts if re.search(loading.EXPERT_TENSOR, name) else weights)[int(match[1])] += size
        elif match := _CACHE.search(name):
            cache[int(match[1])] += size
    blocks = [Layer(weights[index], experts[index], cache[index]) for index in range(count - 1)]
    rest = whole.weights - sum(block.weights + block.experts for block in blocks)
    return (*blocks, Layer(rest, 0, whole.cache - sum(block.cache for block in blocks)))


def measure_projector(path: str) -> Projector:
    """Measure on the CPU: mtmd's dry run really allocates, and on a full card it would abort.

    Its graph is that of a warm-up image, which may be smaller than the largest that the projector accepts. Lowering the
    limit shrinks the graph only from there down, which tells how large an image was measured.
    """
    with native.complaints() as complaints:
        size, most_tokens, non_causal = _try_projector(path, 0)
    if not size:
        raise RunnerError(f"llama.cpp cannot load the projector: {cause(''.join(complaints))}")
    sides = range(1, math.isqrt(max(0, most_tokens)) + 1)
    smaller = bisect.bisect(sides, False, key=lambda side: _try_projector(path, side * side)[0] >= size)
    if smaller in (0, len(sides)):  # the graph does not depend on the limit, or only the limit itself gives it
        return Projector(size, max(0, most_tokens), non_causal)
    return Projector(size, sides[smaller] ** 2, non_causal)


def _try_projector(path: str, image_max_tokens: int) -> tuple[int, int, bool]:
    usage = _projector_usage(os.fsencode(path), loading.projector_params(image_max_tokens, threads=1))
    return sum(size for _, size in usage.by_device.rows(1)), usage.image_max_tokens, usage.non_causal


def main() -> None:
    measurer = None
    for line in sys.stdin.buffer:
        files, question = msgspec.json.decode(line, type=tuple[Files, Question])
        measurer = measurer or Measurer(files)
        try:
            reply = Reply(msgspec.Raw(msgspec.json.encode(measurer.answer(question))))
        except RunnerError as error:
            reply = Reply(error=str(error))
        sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
