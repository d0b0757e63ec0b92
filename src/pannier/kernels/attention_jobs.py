"""Dividing attention into items."""

import array
import math
import struct
from typing import NamedTuple

from pannier.kernels import attention
from pannier.kernels.attention import LISTING_BYTES, SCORES_BYTES, Heads
from pannier.kernels.cache_tile import CACHE_TYPES
from pannier.kernels.compiling import Compiler
from pannier.kernels.exponentials import LOG2_E
from pannier.kernels.instructions import InstructionSet
from pannier.kernels.jobs import SCRATCH_BYTES, Job, Memory, pieces
from pannier.kernels.softmax import State
from pannier.kernels.tiling import Tiles

_ITEM_QUERIES = 256  # for whom a tile is converted once; more would fall out of the second cache
_ITEMS_PER_THREAD = 4
_LEAST_SPLIT_TILES = 2


class Cache(NamedTuple):
    address: int
    cell_bytes: int
    head_bytes: int


class Queries(NamedTuple):
    address: int
    token_bytes: int
    head_bytes: int
    slice_bytes: int
    slice_tokens: int


class Layer(NamedTuple):
    heads: Heads
    queries: Queries
    keys: Cache
    values: Cache
    sinks: int
    outputs: int
    tokens: int
    kv_heads: int
    group: int
    scale: float
    cap: float


class Division(NamedTuple):
    item_tokens: int
    item_heads: int
    splits: int


def best_for(heads: Heads, available: list[InstructionSet]) -> InstructionSet | None:
    """The first whose vectors divide a key and a value."""
    if heads.key_width % 8 or not {heads.key_type, heads.value_type} <= CACHE_TYPES.keys():
        return None
    return next((each for each in available if math.gcd(heads.key_width, heads.value_width) % each.lanes == 0), None)


def divide(layer: Layer, state_bytes: int, tiles: int, memory: Memory) -> Division | None:
    """None if not even one token's queries fit in the scratch."""
    room = (SCRATCH_BYTES - layer.heads.tile_bytes) // (state_bytes + SCORES_BYTES + LISTING_BYTES)
    if not (most := min(room, max(layer.group, _ITEM_QUERIES)) // layer.group):
        return None
    tokens = pieces(layer.tokens, pieces(layer.tokens, most))
    # An item takes all the heads that it can, since a cell has them side by side. But a short cache has too few splits.
    fewest_items = pieces(memory.threads, pieces(layer.tokens, tokens) * pieces(tiles, 2 * _LEAST_SPLIT_TILES))
    heads = pieces(layer.kv_heads, max(fewest_items, pieces(layer.kv_heads, most // tokens)))
    units = pieces(layer.tokens, tokens) * pieces(layer.kv_heads, heads)
    wanted = 1 if memory.threads == 1 else pieces(_ITEMS_PER_THREAD * memory.threads, units)
    fitting = memory.shared_bytes // (units * tokens * heads * layer.group * state_bytes)
    return Division(tokens, heads, max(1, min(wanted, tiles // _LEAST_SPLIT_TILES, fitting)))


def job(compiler: Compiler, memory: Memory, instructions: InstructionSet, layer: Layer, tiles: Tiles) -> Job | None:
    heads = layer.heads
    state = State(heads.key_width, heads.value_width, instructions.lanes)
    if not (division := divide(layer, state.size, tiles.capacity, memory)):
        return None
    units = pieces(layer.tokens, division.item_tokens) * pieces(layer.kv_heads, division.item_heads)
    counters = array.array("q", bytes(8 * units))
    scale = layer.scale / layer.cap if layer.cap else layer.scale * LOG2_E
    arguments = attention.Arguments(
        *layer.queries,
        *layer.keys,
        *layer.values,
        *(layer.sinks, layer.outputs, layer.tokens, layer.kv_heads, layer.group),
        _bits(scale),
        _bits(layer.cap * LOG2_E),
        *tiles.addresses,
        8 * tiles.capacity,
        *division,
        memory.shared,
        counters.buffer_info()[0],
    )
    kernel = compiler.address(attention.attention, heads, instructions)
    return Job(kernel, units * division.splits, memory, arguments, keep=(counters, tiles))


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
