"""A model's costs for the planner: from the notebook where they are known, and otherwise from a dry run."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import astuple, replace

from pannier.devices.environment import PROCESS_ENVIRONMENT, runner_environment
from pannier.engine.ipc import dry_runs
from pannier.engine.ipc.dry_runs import AskAccepts, AskDraft, AskSurvey, AskTraits, AskUsage, DryRunner, Question
from pannier.errors import RunnerError
from pannier.fleet.measurements import MeasurementCache
from pannier.planner.costs import Survey, Traits, Usage
from pannier.planner.plan import HOST, ContextShape, Draft, Files, Placement, worker_of

log = logging.getLogger("pannier.fleet")


class MeasuredCosts:
    """The planner's Costs for the length of one search. Leaving the block ends its children.

    Only the GPUs in `reachable` are really touched; stand-ins play every other device.
    """

    def __init__(self, files: Files, measurements: MeasurementCache, reachable: Collection[str]) -> None:
        self._files, self._measurements, self._reachable = files, measurements, reachable
        self._children: dict[tuple[str, ...], DryRunner] = {}  # by the NVIDIA cards that they see
        self._traits: Traits | None = None
        self._adapter_bytes = sum(Path(adapter).stat().st_size for adapter in files.adapters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.close()
        self._measurements.save()

    @property
    def traits(self) -> Traits:
        self._traits = self._traits or self._ask(AskTraits(), Traits)
        return self._traits

    def accepts(self, cache_type: str) -> bool:
        return self._ask(AskAccepts(cache_type), bool)

    def survey(self, shape: ContextShape) -> Survey:
        survey = self._ask(AskSurvey(shape), Survey)
        layers = (replace(layer, weights=layer.weights + self._adapters(1)) for layer in survey.layers)
        return replace(survey, layers=tuple(layers))

    def measure(self, placement: Placement, shape: ContextShape) -> dict[str, Usage]:
        try:
            usage = self._usage(placement, shape)
        except RunnerError as error:
            if not any(device_id in self._reachable for device_id, _ in placement.layers):
                raise
            log.warning("A dry run on the GPU failed, so the plan is made without it: %s", error)
            self._reachable = ()
            usage = self._usage(placement, shape)
        counts = dict(placement.layers)
        counts[HOST] = self.traits.layer_count - sum(counts.values())
        return {key: replace(each, weights=each.weights + self._adapters(counts[key])) for key, each in usage.items()}

    def measure_draft(self, draft: Draft, placement: Placement, shape: ContextShape) -> dict[str, int]:
        source = self._files.draft
        assert source
        if draft.kind == "model":  # it is the same beside any model
            placement, shape = draft.placement, draft.shape

        def ask(usage: AskUsage) -> AskDraft:
            names = dict(zip(dict(placement.layers), dict(usage.placement.layers), strict=True))
            layers = tuple((names[device_id], count) for device_id, count in draft.placement.layers)
            played = replace(draft, placement=Placement(layers))
            return AskDraft(usage.placement, shape, played, source.files.identity if source.files else "")

        return {key: sum(astuple(each)) for key, each in self._usage(placement, shape, ask).items()}

    def _usage(
        self, placement: Placement, shape: ContextShape, ask: Callable[[AskUsage], AskUsage] = lambda usage: usage
    ) -> dict[str, Usage]:
        ids = [device_id for device_id, _ in placement.layers]
        question = ask(_question(placement, shape, real=ids))
        if self._measurements.get(_key(question)) is None:  # what a GPU once said beats what its stand-in says now
            question = ask(_question(placement, shape, real=self._reachable))
        usage = self._ask(question, dict[str, Usage])
        names = [name for name, _ in question.placement.layers]
        return {
            device_id: usage.get(name, Usage()) for device_id, name in zip((*ids, HOST), (*names, HOST), strict=True)
        }

    def _adapters(self, layer_count: int) -> int:
        """An adapter's tensors go where their layers are."""
        return self._adapter_bytes * layer_count // self.traits.layer_count

    def _ask[T](self, question: Question, kind: type[T]) -> T:
        if (answer := self._measurements.get(key := _key(question))) is None:
            answer = self._child(question.placement if isinstance(question, AskUsage) else Placement()).ask(question)
            self._measurements.put(key, answer)
        return msgspec.json.decode(answer, type=kind)

    def _child(self, placement: Placement) -> DryRunner:
        cards = placement.cuda_ids
        if cards not in self._children:
            for other in [key for key in self._children if key and cards]:  # each holds a context on its cards
                self._children.pop(other).close()
            self._children[cards] = DryRunner(self._files, PROCESS_ENVIRONMENT | runner_environment(placement))
        return self._children[cards]


def _question(placement: Placement, shape: ContextShape, real: Collection[str]) -> AskUsage:
    """Stand-ins are named by their place alone, so one answer serves any devices in the same roles."""

    def name(index: int, device_id: str) -> str:
        if worker_of(device_id):
            return f"{dry_runs.WORKER_STAND_IN}{index}"
        return device_id if device_id in real else f"{dry_runs.CARD_STAND_IN}{index}"

    layers = tuple((name(index, device_id), count) for index, (device_id, count) in enumerate(placement.layers))
    return AskUsage(Placement(layers, host_experts=placement.host_experts), shape)


def _key(question: Question) -> str:
    return msgspec.json.encode(question).decode()
