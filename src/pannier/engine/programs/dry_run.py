"""The child that measures. llama.cpp builds the real model, KV cache and graphs, and allocates none of them."""

import functools
from collections import Counter
from collections.abc import Mapping
from contextlib import closing

import msgspec
from msgspec.structs import astuple, replace

from pannier import child
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.ipc.dry_runs import (
    CARD_STAND_IN,
    WORKER_STAND_IN,
    AskAccepts,
    AskDraft,
    AskSurvey,
    AskTraits,
    AskUsage,
    Question,
)
from pannier.engine.llama import estimates, loading, logged_sizes, projector_costs, tensor_files
from pannier.engine.llama.context import Context
from pannier.engine.llama.draft_context import DraftContext
from pannier.engine.llama.model import Model
from pannier.engine.llama.stand_ins import StandIn
from pannier.errors import RunnerError
from pannier.planner.costs import Survey, Traits, Usage
from pannier.planner.plan import HOST, ContextShape, Draft, Files, Placement

_SURVEYOR = f"{CARD_STAND_IN}0"
_SMALL = ContextShape(pool_tokens=256, slots=1, batch_tokens=32, max_outputs=32)


class Measurer:
    """Answers questions about one model, keeping it loaded for as long as the placement stays the same."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._loaded: Model | None = None

    def answer(self, question: Question) -> object:
        match question:
            case AskTraits():
                return self._traits()
            case AskAccepts(cache_type):
                return self._accepts(cache_type)
            case AskSurvey(shape):
                return self._survey(shape)
            case AskDraft(placement, shape, draft):
                return {key: (size, 0, 0) for key, size in self._draft_bytes(placement, shape, draft).items()}
            case AskUsage(placement, shape):
                return self._usage(placement, shape)

    def close(self) -> None:
        if self._loaded:
            self._loaded.close()
        self._loaded = None

    def _traits(self) -> Traits:
        model, projector = self._model(Placement()), self._files.projector
        pooling = loading.is_pooling(model)
        with self._context(Placement(), replace(_SMALL, rollback_tokens=1)) as context:
            causal, can_roll_back = context.causal, context.can_roll_back
        return Traits(
            layer_count=model.layer_count,
            trained_tokens=model.trained_tokens,
            output_row_bytes=4 * ((model.vocabulary_size if causal else 0) + (model.width if pooling else 0)),
            costly_slots=model.recurrent or model.window > 0,
            can_roll_back=can_roll_back and not pooling,
            pooling=pooling,
            causal=causal,
            projector=projector_costs.measure(projector, model) if projector else None,
            recurrent=model.recurrent,
        )

    def _accepts(self, cache_type: str) -> bool:
        try:
            with self._context(Placement(), replace(_SMALL, cache_type=cache_type)):
                return True
        except RunnerError:
            return False

    def _survey(self, shape: ContextShape) -> Survey:
        count = (self._loaded or self._model(Placement())).layer_count
        placement = Placement(layers=((_SURVEYOR, count),))
        if not _can_measure(placement):
            return self._estimate(shape)
        with self._context(placement, shape) as context, _stand_in(_SURVEYOR).itemised() as tensors:
            usage = loading.allocated(context.pointer)
        whole = Usage(*usage[_SURVEYOR])
        return Survey(estimates.layers(tensors, whole, count), whole.compute, Usage(*usage[HOST]))

    def _usage(self, placement: Placement, shape: ContextShape) -> dict[str, tuple[int, ...]]:
        if not _can_measure(placement):
            return {key: astuple(each) for key, each in estimates.usage(self._estimate(shape), placement).items()}
        with self._context(placement, shape) as context:
            return dict(loading.allocated(context.pointer))

    def _draft_bytes(self, placement: Placement, shape: ContextShape, draft: Draft) -> Counter[str]:
        source = self._files.draft
        assert source
        if draft.kind == "model" and source.files:
            with closing(Measurer(source.files)) as measurer:
                return _totals(measurer._usage(placement, shape))
        if not _can_measure(placement):
            raise RunnerError("this build of llama.cpp does not tell how much memory a head takes")
        alone = _totals(self._usage(placement, shape))
        model = loading.load_model(self._files, placement, dry=True, with_head=draft.kind == "own head")
        with closing(model), closing(Context(model, shape, 1, (), 0)) as context:
            head = DraftContext(draft, self._files, context, dry=True)
            sizes = _totals(loading.allocated(context.pointer)) + head.allocated() - alone
            head.free()
        return sizes

    def _estimate(self, shape: ContextShape) -> Survey:
        with self._context(Placement(), shape) as context:
            log, count, causal = loading.context_log(context.pointer), context.model.layer_count, context.causal
        cache = logged_sizes.cache_by_layer(log, count - 1)
        compute = sum(compute for _, (_, _, compute) in logged_sizes.buffers(log, {}))
        if not compute or (causal and not cache):
            raise RunnerError(
                "this build of llama.cpp does not tell how much memory a model takes; "
                "run `pannier engine install` for the build that Pannier is tested with"
            )
        return estimates.survey(self._weights, cache, compute, count)

    @functools.cached_property
    def _weights(self) -> estimates.Sizes:
        return [(name, stored.size) for name, stored in tensor_files.index(self._files).items()]

    def _context(self, placement: Placement, shape: ContextShape) -> closing[Context]:
        return closing(Context(self._model(placement), shape, threads=1, adapters=(), workspace_bytes=0))

    def _model(self, placement: Placement) -> Model:
        if self._loaded and self._loaded.placement != placement:
            self.close()
        if self._loaded is None:
            for name in filter(_is_stand_in, placement.device_ids):
                _stand_in(name)
            self._loaded = loading.load_model(self._files, placement, dry=True)
        return self._loaded


def _totals(usage: Mapping[str, tuple[int, ...]]) -> Counter[str]:
    return Counter({device_id: sum(sizes) for device_id, sizes in usage.items()})


def _is_stand_in(device_id: str) -> bool:
    return device_id.startswith((CARD_STAND_IN, WORKER_STAND_IN))


@functools.cache
def _stand_in(name: str) -> StandIn:
    return StandIn(name, local=name.startswith(CARD_STAND_IN))


def _can_measure(placement: Placement) -> bool:
    playable = capabilities.has(Capability.STAND_INS) or not any(map(_is_stand_in, placement.device_ids))
    return playable and capabilities.has(Capability.MEMORY_BREAKDOWN)


def main() -> None:
    measurer = functools.cache(Measurer)

    def answer(line: bytes) -> object:
        files, question = msgspec.json.decode(line, type=tuple[Files, Question])
        return measurer(files).answer(question)

    child.serve(answer)


if __name__ == "__main__":
    main()
