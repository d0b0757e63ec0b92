"""What dry runs tell the planner. No formula for any architecture is ours: every figure here is llama.cpp's."""

from typing import Protocol

from msgspec import Struct

from pannier.planner.plan import ContextShape, Draft, Placement


class Usage(Struct, frozen=True, array_like=True):
    """Bytes that a model and its context take of one device."""

    weights: int = 0
    cache: int = 0
    compute: int = 0


class Layer(Struct, frozen=True, array_like=True):
    """Bytes that move with one layer."""

    weights: int  # without the experts
    experts: int
    cache: int


class Survey(Struct, frozen=True):
    """A model wholly on one device, layer by layer."""

    layers: tuple[Layer, ...]  # the output layer last
    compute: int
    host: Usage  # what never leaves the host


class Projector(Struct, frozen=True):
    size: int  # weights, and the graph of the largest image or audio segment
    image_max_tokens: int  # 0 where the projector fixes the size
    non_causal: bool  # an image must then be prefilled in one batch
    image_min_tokens: int = 0  # smaller images are scaled up
    lower_limits: dict[int, int] = {}  # the size with each lower limit on an image's tokens
    scratch: dict[int, int] = {}  # by limit: what the host needs for a moment, wherever the projector is

    def size_at(self, image_max_tokens: int) -> int:
        return self.lower_limits.get(image_max_tokens, self.size)


class Traits(Struct, frozen=True):
    """What does not depend on placement or shape."""

    layer_count: int  # the output layer included
    trained_tokens: int
    output_row_bytes: int  # of one row of logits or one embedding, on the host
    costly_slots: bool = False  # each sequence has a recurrent state or a sliding window of its own
    can_roll_back: bool = False
    pooling: bool = False  # it embeds or scores passages
    causal: bool = True  # its input can be prefilled in chunks
    projector: Projector | None = None
    recurrent: bool = False  # it can verify drafts only as far as it can roll back


class Costs(Protocol):
    """One model's measurements. The same question always gets the same answer."""

    @property
    def traits(self) -> Traits: ...

    def accepts(self, cache_type: str) -> bool: ...

    def survey(self, shape: ContextShape) -> Survey: ...

    def measure(self, placement: Placement, shape: ContextShape) -> dict[str, Usage]:
        """By device id, the host included and the projector not."""
        ...

    def measure_draft(self, draft: Draft, placement: Placement, shape: ContextShape) -> dict[str, int]:
        """The bytes that a draft adds to the model with this placement and shape. RunnerError if it does not load."""
        ...
