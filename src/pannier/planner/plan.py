"""The values that the planner takes and gives."""

from msgspec import Struct

HOST = "CPU"


class Device(Struct, frozen=True):
    """One device's memory at the moment a load is planned."""

    id: str  # stable between processes: a GPU's UUID, a worker's address, or HOST
    name: str
    free_bytes: int
    total_bytes: int


class Wishes(Struct, frozen=True):
    """What the operator and the request ask of a load. None leaves the choice to the planner."""

    gpu_layers: int | None = None
    main_gpu: int | None = None
    devices: tuple[str, ...] | None = None
    slots: int | None = None
    batch_tokens: int | None = None
    threads: int | None = None
    use_mmap: bool | None = None
    cache_type: str | None = None
    flash_attention: bool | None = None


class Shape(Struct, frozen=True):
    """The dimensions of a llama.cpp context."""

    pool_tokens: int
    slots: int  # sequences that the context holds at once, running or idle
    batch_tokens: int
    max_outputs: int  # rows of logits in one batch, drafts included
    cache_type: str = "f16"
    flash_attention: bool = True
    rollback_tokens: int = 0  # how far a recurrent state can be wound back


class Placement(Struct, frozen=True):
    """Where the weights go. The default is everything on the host."""

    layers: tuple[tuple[str, int], ...] = ()  # (device id, count) in layer order; earlier layers stay on the host
    projector_device: str = HOST
    image_max_tokens: int = 0  # the largest image that was measured; 0 without a projector


class Share(Struct, frozen=True):
    """What one model takes of one device, in bytes."""

    id: str
    name: str
    capacity: int
    layers: int = 0
    weights: int = 0
    cache: int = 0
    compute: int = 0
    projector: int = 0
    reserve: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.projector + self.reserve


class Plan(Struct, frozen=True):
    """How to load one model, and why so."""

    fits: bool
    context: int  # the largest pool that fits with this placement
    shape: Shape
    placement: Placement
    shares: tuple[Share, ...]  # the host last
    reasons: tuple[str, ...] = ()


class Files(Struct, frozen=True):
    """The files of one model, in a form that llama.cpp loads."""

    weights: str
    projector: str | None = None
    adapters: tuple[str, ...] = ()
