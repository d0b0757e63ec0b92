"""The values that the planner takes and gives."""

from typing import Any, Literal

from msgspec import Struct

HOST = "CPU"
MIB = 1 << 20

Kind = Literal["host", "gpu", "worker", "imagined"]
DraftKind = Literal["model", "own head", "side head"]  # a smaller model, or an MTP head in the weights or beside them


def is_cuda(device_id: str) -> bool:
    return device_id.startswith(("GPU-", "MIG-"))


def worker_id(address: str, index: int) -> str:
    """A worker's first device is known by the worker's address alone."""
    return f"{address}/{index}" if index else address


def worker_of(device_id: str) -> tuple[str, int] | None:
    """The address and index behind `worker_id`, or None for a device of this machine."""
    address, _, index = device_id.partition("/")
    return (address, int(index or 0)) if ":" in address else None


class Device(Struct, frozen=True):
    """One device's memory at the moment a load is planned."""

    id: str  # stable between processes: a GPU's UUID, a worker's address, or HOST
    name: str
    free_bytes: int
    total_bytes: int
    kind: Kind = "gpu"
    speed: int = 0  # memory bandwidth in GB/s; 0 where it is unknown
    shares_host: bool = False  # what it holds is taken from the host too
    reserve_bytes: int = 0  # kept free beside the plan, for the driver or for the runner's own process
    problem: str = ""  # why it has no room, if it could not be probed


class LoadOptions(Struct, frozen=True):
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
    pool_tokens: int | None = None  # exactly this pool, up to the trained length, however much more would fit
    spread: bool = False
    draft: bool = True


class ContextShape(Struct, frozen=True):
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
    image_max_tokens: int = 0  # the largest image that is planned for; 0 where the projector fixes the size, or is none
    host_experts: int = 0  # the experts of this many first layers stay on the host, wherever the layers are
    image_min_tokens: int = 0

    @property
    def device_ids(self) -> tuple[str, ...]:
        """Every device in use but the host."""
        used = dict.fromkeys([*(device_id for device_id, _ in self.layers), self.projector_device])
        return tuple(device_id for device_id in used if device_id != HOST)

    @property
    def cuda_ids(self) -> tuple[str, ...]:
        """The NVIDIA cards in use, in the order in which the runner's CUDA numbers them."""
        return tuple(filter(is_cuda, self.device_ids))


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
    draft: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.projector + self.reserve + self.draft


class Draft(Struct, frozen=True):
    """How a model's draft is loaded. A head that is part of the weights has their placement."""

    name: str
    kind: DraftKind
    placement: Placement
    shape: ContextShape

    @property
    def detachable(self) -> bool:
        """Whether a runner can free it without loading its model again."""
        return self.kind != "own head"


class Plan(Struct, frozen=True):
    """How to load one model, and why so."""

    fits: bool
    context: int  # the largest pool that fits with this placement
    shape: ContextShape
    placement: Placement
    shares: tuple[Share, ...]  # the host last
    reasons: tuple[str, ...] = ()
    trained_tokens: int = 0
    workspace_bytes: int = 0  # a part of the host's reserve
    draft: Draft | None = None

    @property
    def host_share(self) -> Share:
        return self.shares[-1]


class Files(Struct, frozen=True):
    """The files of one model, in a form that llama.cpp loads."""

    weights: str
    projector: str | None = None
    adapters: tuple[str, ...] = ()
    overrides: tuple[tuple[str, int | float | str], ...] = ()  # GGUF keys, and the values to read in their place
    more_weights: tuple[str, ...] = ()  # the further shards of a split GGUF
    identity: str = ""  # the same for the same contents, wherever the files lie
    draft: DraftSource | None = None
    notes: tuple[str, ...] = ()  # for the operator, on drafts that cannot be used


class DraftSource(Struct, frozen=True):
    """What can draft tokens for a model."""

    name: str
    kind: DraftKind
    files: Files | None = None  # none for its own head


def describe(plan: Plan) -> dict[str, Any]:
    """The JSON of `pannier plan --json` and of /api/ps."""
    columns = ("name", "capacity", "layers", "weights", "cache", "compute", "projector", "reserve", "draft")
    return {
        "fits": plan.fits,
        "context": min(plan.context, plan.trained_tokens or plan.context),
        "devices": [{column: getattr(share, column) for column in columns} for share in plan.shares],
        "draft": plan.draft and plan.draft.name,
    }
