"""Where the engine's libraries are, and what they were built with. Only file names are read: nothing is loaded."""

import functools
import hashlib
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from pannier.errors import PannierError
from pannier.settings import EngineSettings

# Where CMake puts libraries. An install has its loadable backends in bin, and the rest in lib.
_LIBRARY_FOLDERS = ("", "bin", "bin/Release", "lib", "lib64")
_LIBRARY_NAME = re.compile(r"(?:lib)?(llama|mtmd|ggml(?:-.+?)?)(?:\.so(?:\.\d+)*|(?:\.\d+)*\.dylib|\.dll)")
_REQUIRED = ("llama", "ggml", "ggml-base")
_HEADER_FOLDERS = ("include", "src", "ggml/include", "ggml/src", "tools/mtmd")


class NoEngineError(PannierError):
    """There are no libraries to load."""


@dataclass(frozen=True, slots=True)
class Pin:
    """The llama.cpp that Pannier is tested with."""

    tag: str
    commit: str
    sdist_version: str
    sdist_sha256: str


@functools.cache
def pin() -> Pin:
    return Pin(**tomllib.loads(Path(__file__).with_name("llama_pin.toml").read_text()))


def data_folder() -> Path:
    import platformdirs  # slow to import, and a child is told its engine

    return EngineSettings.from_env().data_dir or platformdirs.user_data_path("pannier", appauthor=False)


def engines_folder() -> Path:
    return data_folder() / "engines"


def selection_file() -> Path:
    return engines_folder() / "selected"


def selected() -> str | None:
    """The name of the installed engine that is used unless PANNIER_ENGINE is set."""
    try:
        name = selection_file().read_text(errors="replace").strip()
    except FileNotFoundError, NotADirectoryError:
        return None
    return name if name and (engines_folder() / name).is_dir() else None


def has_engine() -> bool:
    return bool(EngineSettings.from_env().engine_dir or selected())


def folder() -> Path:
    """The folder of the engine that this process uses."""
    if own := EngineSettings.from_env().engine_dir:
        return own
    if name := selected():
        return engines_folder() / name
    raise NoEngineError("this needs an engine, and none is installed; run `pannier engine install`")


def installed_name() -> str | None:
    """The name of the engine that this process uses, or None if it is the user's own build."""
    return folder().name if folder().parent == engines_folder() else None


def libraries() -> dict[str, Path]:
    """The shared libraries by bare name: `llama`, `ggml-base`, `ggml-cuda`, `ggml-cpu-haswell`. Paths are absolute."""
    return _libraries(folder())


def backends() -> frozenset[str]:
    """ggml's backends, as it names their libraries: `cpu`, `rpc`, `cuda`, `hip`, `metal`, `vulkan`."""
    return backends_in(folder())


def fingerprint() -> str:
    """Changes whenever the libraries are built again."""
    return _fingerprint(folder())


def libraries_in(build: Path) -> dict[str, Path]:
    """What `libraries` would be for another build. Of a library's versioned names, the shortest is taken."""
    places = [build / each for each in _LIBRARY_FOLDERS]
    if build.name in ("lib", "lib64"):
        places.append(build.parent / "bin")
    found: dict[str, Path] = {}
    for place in filter(Path.is_dir, places):
        for path in sorted(place.iterdir(), key=lambda path: (len(path.name), path.name)):
            if (match := _LIBRARY_NAME.fullmatch(path.name)) and path.is_file():
                found.setdefault(match[1], path.absolute())
    if missing := [name for name in _REQUIRED if name not in found]:
        remedy = (
            "run `pannier engine install`"
            if build.is_relative_to(engines_folder())
            else "set PANNIER_ENGINE to a build of llama.cpp with -DBUILD_SHARED_LIBS=ON, or unset it"
        )
        raise NoEngineError(f"{build} has no shared library {', '.join(missing)}; {remedy}")
    return dict(sorted(found.items()))


_libraries = functools.cache(libraries_in)


def backends_in(build: Path) -> frozenset[str]:
    return frozenset(name.split("-")[1] for name in _libraries(build) if name.startswith("ggml-")) - {"base"}


@functools.cache
def _fingerprint(build: Path) -> str:
    stamps = [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in _libraries(build).items()]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]


def source() -> Path:
    """Where the pinned source is, once it has been fetched."""
    return data_folder() / "source" / pin().tag


def headers() -> list[Path]:
    """The include folders of the pinned source, with its private headers."""
    if not source().is_dir():
        raise NoEngineError(f"the source of llama.cpp is not in {source()}; pannier.installer.source.fetch gets it")
    return [source() / each for each in _HEADER_FOLDERS]
