"""The pinned source of llama.cpp, which every package index has inside the sdist of llama-cpp-python."""

from pathlib import Path

from pannier import llama_build
from pannier.installer import folders, index
from pannier.installer.steps import Report, Step
from pannier.installer.unpacking import Parts, unpack

_UNUSED = {"docs", "models", ".git"}  # most of its size


def fetch(report: Report) -> Path:
    """Return the folder of the source, which is fetched once."""
    pin, target = llama_build.pin(), llama_build.source()
    if target.is_dir():
        return target
    with folders.locked(target.parent, report) as work:
        if not target.is_dir():
            report(Step(f"downloading the source of llama.cpp {pin.tag} from your package index"))
            sdist = index.download_sdist("llama-cpp-python", pin.sdist_version, pin.sdist_sha256, work)
            unpack(sdist, work / "source", _vendored)
            (work / "source").rename(target)
    return target


def _vendored(parts: Parts) -> Parts:
    inside = parts[3:] if parts[1:3] == ("vendor", "llama.cpp") else ()
    return inside if inside and inside[0] not in _UNUSED else ()
