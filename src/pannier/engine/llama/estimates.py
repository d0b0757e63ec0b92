"""A model's costs from its tensors' sizes, where a build cannot measure them on the devices. Pure."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from pannier.engine.llama.loading import EXPERT_TENSOR
from pannier.planner.costs import Layer, Survey, Usage
from pannier.planner.plan import HOST, Placement

Sizes = Sequence[tuple[str, int]]  # bytes by tensor name

_WEIGHT = re.compile(r"blk\.(\d+)\.")
_CACHE = re.compile(r"_l(\d+)$")
_INPUT = re.compile(r"embd|token_types")  # what llama.cpp keeps on the host
_PADDING_BYTES = 4096  # more than any backend adds to a tensor


def layers(tensors: Sizes, whole: Usage, count: int) -> tuple[Layer, ...]:
    """Share the tensors out by the layer in their names. Whatever names none goes with the output layer."""
    weights, experts, cache = Counter[int](), Counter[int](), Counter[int]()
    for name, size in tensors:
        if match := _WEIGHT.match(name):
            (experts if re.search(EXPERT_TENSOR, name) else weights)[int(match[1])] += size
        elif match := _CACHE.search(name):
            cache[int(match[1])] += size
    blocks = [Layer(weights[index], experts[index], cache[index]) for index in range(count - 1)]
    rest = whole.weights - sum(block.weights + block.experts for block in blocks)
    return (*blocks, Layer(rest, 0, whole.cache - sum(block.cache for block in blocks)))


def survey(weights: Sizes, cache: Mapping[int, int], compute: int, count: int) -> Survey:
    """From the file's tensors, and the cache by layer and the compute buffer of a dry run on the host alone."""
    padded = {name: size + _PADDING_BYTES for name, size in weights}
    padded.setdefault("output.weight", padded.get("token_embd.weight", 0))  # tied embeddings are copied
    on_host = sum(padded.pop(name) for name in list(padded) if _INPUT.search(name) and not _WEIGHT.match(name))
    tensors = [*padded.items(), *((f"cache_l{layer}", size) for layer, size in cache.items())]
    whole = Usage(sum(padded.values()), sum(cache.values()))
    return Survey(layers(tensors, whole, count), compute, Usage(on_host, 0, compute))


def usage(surveyed: Survey, placement: Placement) -> dict[str, Usage]:
    """On the high side: each device gets the whole graph's memory, and room to borrow the largest layer on the host."""
    placed = [device_id for device_id, count in placement.layers for _ in range(count)]
    owners = [HOST] * (len(surveyed.layers) - len(placed)) + placed
    weights, cache, borrowed = Counter({HOST: surveyed.host.weights}), Counter[str](), 0
    for index, (owner, layer) in enumerate(zip(owners, surveyed.layers, strict=False)):
        experts_owner = HOST if index < placement.host_experts else owner
        weights[owner] += layer.weights
        weights[experts_owner] += layer.experts
        cache[owner] += layer.cache
        left = layer.weights + layer.cache if owner == HOST else 0
        borrowed = max(borrowed, left + (layer.experts if experts_owner == HOST else 0))
    return {
        owner: Usage(size, cache[owner], surveyed.compute + (0 if owner == HOST else borrowed))
        for owner, size in weights.items()
    }
