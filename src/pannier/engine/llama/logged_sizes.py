"""Sizes as llama.cpp's log gives them, for builds without the C++ memory queries. Pure.

The log rounds to a hundredth of a MiB, so each size here is rounded up by that much.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping

from pannier.planner.plan import HOST, MIB

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|rotation|compute|DSV4 \S+ state) buffer size = +([\d.]+) MiB")
_CACHE = re.compile(r"layer +(\d+): dev = |(?<!buffer )size = +([\d.]+) MiB")
_PROJECTOR_WEIGHTS = re.compile(r"model size: +([\d.]+) MiB")
_PROJECTOR_GRAPH = re.compile(r"compute buffer size = +([\d.]+) MiB")
_ADVICE = re.compile(r"--image-min-tokens (\d+)")


def kept(log: str) -> str:
    """The lines that are read here."""
    return "".join(line for line in log.splitlines(keepends=True) if " MiB" in line or ": dev = " in line)


def buffers(log: str, names: Mapping[str, str]) -> list[tuple[str, tuple[int, int, int]]]:
    """Each buffer's device id, with its bytes as weights, cache or compute. `names` has the ids by buffer name."""
    found = []
    for name, kind, mib in _BUFFER.findall(log):
        size = _bytes(mib)
        sizes = {"model": (size, 0, 0), "compute": (0, 0, size)}.get(kind, (0, size, 0))
        found.append((names.get(name.removesuffix("_Mapped").removesuffix("_Private"), HOST), sizes))
    return found


def cache_by_layer(log: str, layer_count: int) -> Counter[int]:
    """The log lists the layers of each cache, and then its size, even in a dry run. They get equal shares of it."""
    shares, layers = Counter[int](), []
    for layer, mib in _CACHE.findall(log):
        if layer:
            layers.append(int(layer))
        else:
            holders, layers = layers or list(range(layer_count)), []
            shares.update(dict.fromkeys(holders, math.ceil(_bytes(mib) / len(holders))))
    return shares


def projector_bytes(log: str) -> tuple[int, int]:
    """The weights, and the graph of the warm-up."""
    return sum(map(_bytes, _PROJECTOR_WEIGHTS.findall(log))), sum(map(_bytes, _PROJECTOR_GRAPH.findall(log)))


def advised_image_tokens(log: str) -> int:
    """The fewest tokens with which a model can point at things in an image, where llama.cpp warns of that."""
    return int(found[1]) if (found := _ADVICE.search(log)) else 0


def _bytes(mib: str) -> int:
    return math.ceil((float(mib) + 0.01) * MIB) if float(mib) else 0
