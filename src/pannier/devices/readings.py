"""What the systems and the drivers report, before anything is decided."""

from msgspec import Struct


class Cores(Struct, frozen=True):
    """The physical cores that this process may use. Where all are alike, all are performance cores."""

    performance: int
    efficiency: int = 0


class GpuReading(Struct, frozen=True):
    """One GPU as ggml describes it."""

    name: str  # the backend and an index: Vulkan0, ROCm1, MTL0
    description: str  # the model, as its driver words it
    free_bytes: int
    total_bytes: int
    integrated: bool = False
    pci_address: str = ""  # empty where the backend does not know it
