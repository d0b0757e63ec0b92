"""Which engine suits a machine, and which of a release's archives hold it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pannier.errors import PannierError

BACKENDS = ("cuda", "rocm", "vulkan", "metal", "cpu")

Version = tuple[int, ...]

# Upstream builds for CUDA, ROCm and arm64 on Ubuntu 24.04. Its other archives are small enough just to try.
_UBUNTU_24_GLIBC = (2, 39)
_OLDEST_CARD_OF_CUDA_13 = (7, 5)
# The archives hold machine code for these. For any other card the driver compiles, and must be as new as the toolkit.
_PRECOMPILED_CARDS = {(8, 6), (8, 9), (12, 0)}


class NoArchiveError(PannierError):
    """The release has nothing that runs on this machine."""


@dataclass(frozen=True, slots=True)
class Host:
    """What the choice depends on."""

    system: str  # in upstream's words: ubuntu for any Linux, macos, win
    architecture: str  # x64, arm64
    glibc: Version = ()
    gpu_backends: tuple[str, ...] = ()  # those that can drive the main GPU, the best first
    toolkits: frozenset[str] = frozenset()  # the backends whose compilers are installed
    cuda_driver: Version = ()  # the newest CUDA that the driver knows
    cuda_cards: tuple[Version, ...] = ()  # compute capabilities


@dataclass(frozen=True, slots=True)
class Attempt:
    """One way to get an engine."""

    backend: str
    from_source: bool


def attempts(host: Host, backend: str | None) -> list[Attempt]:
    """In the order to try them. An archive comes before a build, but using the GPU comes before either."""
    if backend:
        return [Attempt(backend, from_source=False), Attempt(backend, from_source=True)]
    # ROCm's archive holds none of ROCm's own libraries.
    usable = [each for each in host.gpu_backends if each in BACKENDS and (each != "rocm" or each in host.toolkits)]
    return [
        *(Attempt(each, from_source=False) for each in usable),
        *(Attempt(each, from_source=True) for each in usable if each in host.toolkits),
        *attempts(host, "cpu"),
    ]


def must_find_gpu(host: Host, backend: str) -> bool:
    """Whether an engine that lists no GPU is a failure.

    It is not where the machine has none, as when an image is built. Nor is it with Vulkan on AMD or Intel: those are
    often a processor's own graphics with no driver installed, and the engine still runs on the CPU.
    """
    if backend == "vulkan":
        return "cuda" in host.gpu_backends
    return backend in ("cuda", "rocm") and backend in host.gpu_backends


def archives(names: Iterable[str], tag: str, host: Host, backend: str) -> list[str]:
    """Of a release's files, the engine's archive, and then the CUDA runtime's if it needs that."""
    _check_glibc(host, backend)
    names = list(names)
    kind = {"cuda": r"cuda-(\d+\.\d+)-", "rocm": r"rocm-(\d+\.\d+)-", "vulkan": "vulkan-"}.get(backend)
    if kind is None and (backend == "metal") == ((host.system, host.architecture) == ("macos", "arm64")):
        kind = "cpu-" if host.system == "win" else ""
    pattern = re.compile(rf"llama-{tag}-(bin-{host.system}-{kind}{host.architecture}\.(?:tar\.gz|zip))")
    found = [match for name in names if kind is not None and (match := pattern.fullmatch(name))]
    if not found:
        raise NoArchiveError(f"release {tag} has no {backend} archive for {host.system} on {host.architecture}")
    if backend not in ("cuda", "rocm"):
        return [found[0][0]]
    by_version = {tuple(map(int, match[2].split("."))): match for match in found}
    if backend == "rocm":
        return [by_version[max(by_version)][0]]
    engine = by_version[_cuda_version(host, by_version)]
    runtimes = [name for name in names if name in (f"cudart-{engine[0]}", f"cudart-llama-{engine[1]}")]
    if not runtimes:
        raise NoArchiveError(f"release {tag} lacks the CUDA runtime that goes with {engine[0]}")
    return [engine[0], runtimes[0]]


def _check_glibc(host: Host, backend: str) -> None:
    if host.system != "ubuntu":
        return
    if not host.glibc:
        raise NoArchiveError("the archives need glibc, and this system has another C library")
    if (backend in ("cuda", "rocm") or host.architecture == "arm64") and host.glibc < _UBUNTU_24_GLIBC:
        raise NoArchiveError(
            f"the archive needs glibc {_dotted(_UBUNTU_24_GLIBC)}, and this system has {_dotted(host.glibc)}"
        )


def _cuda_version(host: Host, offered: Iterable[Version]) -> Version:
    offered = sorted(offered)
    if not host.cuda_driver:  # the engine is for another machine, and the oldest toolkit suits the most
        return offered[0]
    has_old_card = any(card < _OLDEST_CARD_OF_CUDA_13 for card in host.cuda_cards)
    candidates = [version for version in offered if version[0] < 13 or not has_old_card]
    if known := [version for version in candidates if version <= host.cuda_driver]:
        return known[-1]
    same_major = [version for version in candidates if version[0] == host.cuda_driver[0]]
    if same_major and _PRECOMPILED_CARDS.issuperset(host.cuda_cards):
        return same_major[0]
    if not candidates:
        raise NoArchiveError(f"CUDA {_dotted(offered[0])} no longer supports this machine's oldest card")
    raise NoArchiveError(
        f"the archive needs a driver for CUDA {_dotted(candidates[0])}, and this one is for "
        f"{_dotted(host.cuda_driver)}; update the NVIDIA driver"
    )


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
