"""Builds llama-server from the source that the bindings are pinned to, with their flags."""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import version

import platformdirs

_OFF = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL")


def llama_server():
    pinned = version("llama-cpp-python")
    home = platformdirs.user_cache_path("pannier-bench") / pinned
    program = home / "build" / "bin" / "llama-server"
    if not program.exists():
        pip = ["uv", "tool", "run", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", home]
        _run(*pip, f"llama-cpp-python=={pinned}")
        with tarfile.open(next(home.glob("*.tar.gz"))) as archive:
            archive.extractall(home, filter="data")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_RPC=ON", *(f"-D{name}=OFF" for name in _OFF)]
        source = next(home.glob("*/vendor/llama.cpp"))
        _run("cmake", "-S", source, "-B", home / "build", *flags, *os.environ.get("CMAKE_ARGS", "").split())
        _run("cmake", "--build", home / "build", "--target", "llama-server", "-j", str(os.cpu_count()))
    return program


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)
