"""What the installed llama.cpp was built with. Only file names are read, so nothing native is loaded."""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from pannier.errors import PannierError


@functools.cache
def libraries() -> dict[str, Path]:
    """The shared libraries by bare name: `llama`, `ggml-base`, `ggml-cuda`."""
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise PannierError("llama-cpp-python is not installed; install Pannier again")
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(spec.origin).parent / "lib")
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in (".so", ".dylib", ".dll"))
    return {path.name.partition(".")[0].removeprefix("lib"): path for path in paths}


def backends() -> frozenset[str]:
    """ggml's backends, as it names their libraries: `cpu`, `rpc`, `cuda`, `hip`, `metal`, `vulkan`."""
    return frozenset(name.split("-")[1] for name in libraries() if name.startswith("ggml-")) - {"base"}


@functools.cache
def fingerprint() -> str:
    """Changes whenever the libraries are built again."""
    stamps = [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in libraries().items()]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
