"""A model whose costs are plain arithmetic, for testing the search without llama.cpp."""

from dataclasses import dataclass

from pannier.planner.costs import Layer, Projector, Survey, Traits, Usage
from pannier.planner.plan import HOST, MIB, Device

GIB = 1024 * MIB


@dataclass
class MadeUp:
    """By default 20 layers of 100 MiB and an output layer of 200, with 640 MiB of cache for 8,192 tokens."""

    blocks: int = 20
    experts: int = 0  # bytes a layer
    state: int = 0  # bytes a layer and slot
    window: int = 0  # tokens beyond which half of the layers' cache stops growing
    split_compute: int = 0  # what a device needs beyond the survey when it lacks some layer
    trained: int = 131072
    projector: Projector | None = None
    pooling: bool = False
    causal: bool = True

    @property
    def traits(self):
        stateful = self.state > 0
        return Traits(self.blocks + 1, self.trained, 0, stateful, stateful, self.pooling, self.causal, self.projector)

    def accepts(self, cache_type):
        return cache_type != "q4_0"

    def survey(self, shape):
        def cache(index):
            tokens = min(shape.pool_tokens, self.window) if self.window and index % 2 else shape.pool_tokens
            return tokens * 4096 + self.state * shape.slots * (1 + shape.rollback_tokens)

        layers = (
            *(Layer(100 * MIB, self.experts, cache(index)) for index in range(self.blocks)),
            Layer(200 * MIB, 0, 0),
        )
        return Survey(layers, shape.batch_tokens * MIB // 4, Usage(50 * MIB, 0, 10 * MIB))

    def measure(self, placement, shape):
        survey = self.survey(shape)
        owners = [device_id for device_id, count in placement.layers for _ in range(count)]
        owners = [HOST] * (len(survey.layers) - len(owners)) + owners
        compute = survey.compute + (self.split_compute if len(set(owners)) > 1 else 0)
        totals = {owner: [0, 0, compute] for owner in owners} | {HOST: [50 * MIB, 0, 10 * MIB]}
        for index, (owner, layer) in enumerate(zip(owners, survey.layers, strict=True)):
            totals[owner][0] += layer.weights
            totals[owner][1] += layer.cache
            totals[HOST if index < placement.host_experts else owner][0] += layer.experts
        return {owner: Usage(*sizes) for owner, sizes in totals.items()}


def card(name, gib, kind="gpu", **fields):
    return Device(name, name, int(gib * GIB), int(gib * GIB), kind, **fields)


def host(gib=64):
    return card(HOST, gib, "host")
