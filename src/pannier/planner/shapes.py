"""The shapes worth trying for a model, from the most generous to the leanest."""

from msgspec.structs import replace

from pannier.planner.costs import Traits
from pannier.planner.plan import ContextShape, LoadOptions

POOL_STEP = 256  # llama.cpp rounds every pool up to this
FIRST_HOST_POOL = 512  # on the host a pool is committed when it is made, and that takes time
SMALL_POOL = 2048  # for a device that cannot have a useful one
USEFUL_POOL = 8192  # layers are given up to reach this, and no more
LARGEST_FIRST_POOL = 32768
BATCH = 512
LONGEST_PASSAGE = 8192
MOST_SLOTS = 256  # llama.cpp's limit
ROLLBACKS = (7, 3)

# Slots, batch and outputs.
_PLAIN = ((32, BATCH, 32), (8, BATCH // 2, 8))
_COSTLY = ((8, BATCH, 32), (4, BATCH, 32), (2, BATCH, 16), (1, BATCH, 8), (1, BATCH // 2, 8))
_POOLING_SLOTS = 64
_SPLIT_SLOTS = 16


def padded(tokens: int) -> int:
    return max(1, -(-tokens // POOL_STEP)) * POOL_STEP


def power_above(tokens: int) -> int:
    """The smallest power of two that is a pool and holds this many tokens."""
    return 1 << (padded(tokens) - 1).bit_length()


def round_pools(low: int, high: int) -> list[int]:
    """Powers of two and the points halfway, above `low` and up to `high`. Few sizes recur, so their costs are known."""
    sizes = (base << shift for shift in range(high.bit_length()) for base in (2 * POOL_STEP, 3 * POOL_STEP))
    return [size for size in sizes if low < size <= high]


def first_pool_limit(traits: Traits) -> int:
    """A few requests of the trained length are all that is worth setting aside in advance."""
    return min(LARGEST_FIRST_POOL, padded(4 * traits.trained_tokens))


def ladder(traits: Traits, options: LoadOptions, pool_tokens: int) -> list[ContextShape]:
    """The shapes with this pool. Each gives up something that the one before it has."""
    base = ContextShape(pool_tokens, 1, 1, 1, options.cache_type or "f16", options.flash_attention is not False)
    if traits.pooling:
        pool = passage_tokens(traits)
        batch = BATCH if traits.causal else pool
        slots = _COSTLY[0][0] if traits.costly_slots and traits.causal else _POOLING_SLOTS
        return [replace(base, pool_tokens=pool, slots=slots, batch_tokens=batch, max_outputs=batch)]
    shapes = []
    for slots, batch, outputs in _COSTLY if traits.costly_slots else _PLAIN:
        slots = min(options.slots or slots, MOST_SLOTS)
        batch = max(options.batch_tokens or batch, slots, _image_batch(traits))
        pool = max(pool_tokens, padded(_image_batch(traits)))
        batch = min(batch, pool)
        outputs = min(max(outputs, slots), batch)
        shapes.append(replace(base, pool_tokens=pool, slots=slots, batch_tokens=batch, max_outputs=outputs))
    return list(dict.fromkeys(shapes))


def for_split(shape: ContextShape, options: LoadOptions) -> ContextShape:
    """A card takes over the host's layers for any batch of 32 or more, which for decoding is far slower, and which
    llama.cpp mistakes for a lack of flash attention. So a model that is partly on the host gets fewer slots."""
    return shape if options.slots else replace(shape, slots=min(shape.slots, _SPLIT_SLOTS))


def is_comfortable(shape: ContextShape, best: ContextShape) -> bool:
    """Whether a shape is good enough to be worth sparing a device."""
    return shape.batch_tokens == best.batch_tokens and 2 * shape.slots >= best.slots


def passage_tokens(traits: Traits) -> int:
    """The longest passage that a model may embed. Its pool is made for that, and never grows."""
    return min(max(BATCH, padded(traits.trained_tokens)), LONGEST_PASSAGE)


def _image_batch(traits: Traits) -> int:
    """llama.cpp aborts on a non-causal image that is larger than a batch."""
    if traits.projector and traits.projector.non_causal:
        return traits.projector.image_max_tokens or BATCH
    return 1
