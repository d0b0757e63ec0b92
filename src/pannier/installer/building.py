"""Compiles the pinned source with CMake."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from pannier import llama_build
from pannier.devices import cores
from pannier.errors import PannierError
from pannier.installer import index, source, survey
from pannier.installer.steps import ProgramError, Report, Step, run

_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_RPC": "ON",
    "LLAMA_BUILD_MTMD": "ON",
    "LLAMA_BUILD_COMMON": "OFF",
    "LLAMA_BUILD_TOOLS": "OFF",
    "LLAMA_BUILD_APP": "OFF",
    # The libraries are moved afterwards. They must still find each other, and the GPU toolkit's.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "@loader_path" if sys.platform == "darwin" else "$ORIGIN",
    "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
}
_BACKEND_OPTIONS = {
    "cpu": "-DGGML_METAL=OFF",
    "cuda": "-DGGML_CUDA=ON",
    "rocm": "-DGGML_HIP=ON",
    "vulkan": "-DGGML_VULKAN=ON",
    "metal": "-DGGML_METAL=ON",
}
_OLDEST_CMAKE = (3, 21)  # for ROCm
_COMPILERS = ("c++", "g++", "clang++", "cl")
_NINJA_COUNT = re.compile(r"\[(\d+)/(\d+)\]")


def options(backend: str | None, cmake_args: str) -> list[str]:
    """CMake's arguments. The user's come last, and so win."""
    pin = llama_build.pin()
    identity = {"LLAMA_BUILD_NUMBER": pin.tag.removeprefix("b"), "LLAMA_BUILD_COMMIT": pin.commit[:9]}
    try:
        own = shlex.split(cmake_args.replace(os.sep, "/"))  # on Windows a backslash escapes nothing
    except ValueError as error:
        raise PannierError(f"CMAKE_ARGS: {error}") from None
    defined = [f"-D{name}={value}" for name, value in (_OPTIONS | identity).items()]
    return [*defined, *([_BACKEND_OPTIONS[backend]] if backend else []), *own]


def build(arguments: list[str], work: Path, log: Path, report: Report) -> Path:
    """Return the folder of the libraries, which is inside `work`."""
    environment = _environment(work, report)
    cmake = shutil.which("cmake", path=environment["PATH"]) or "cmake"
    tree = source.fetch(report)
    status = f"compiling llama.cpp {llama_build.pin().tag}, which takes a few minutes"
    with log.open("w", encoding="utf-8") as file:

        def follow(line: str) -> None:
            print(line, end="", file=file, flush=True)
            if count := _NINJA_COUNT.match(line):
                report(Step(status, int(count[2]), int(count[1]), "files"))

        report(Step(status))
        try:
            run("CMake", [cmake, "-S", tree, "-B", work / "build", *arguments], environment, work, follow)
            run("the compiler", [cmake, "--build", work / "build", "--config", "Release"], environment, work, follow)
        except ProgramError as error:
            raise ProgramError(f"{error}\n    All of its output is in {log}") from None
    return llama_build.libraries_in(work / "build")["llama"].parent


def _environment(work: Path, report: Report) -> dict[str, str]:
    """With CMake and Ninja on its PATH, which are fetched for this build if the system lacks them."""
    path = survey.toolkit_path()
    has_compiler = bool(os.environ.get("CXX")) or any(shutil.which(name, path=path) for name in _COMPILERS)
    if not has_compiler and sys.platform != "win32":  # there CMake finds Visual Studio by itself
        raise PannierError(
            "no C++ compiler is installed; install g++ or clang, or on macOS run `xcode-select --install`"
        )
    defaults = {"CMAKE_BUILD_PARALLEL_LEVEL": str(cores.thread_count())}
    missing = [] if _cmake_version(path) >= _OLDEST_CMAKE else ["cmake"]
    if has_compiler:
        defaults["CMAKE_GENERATOR"] = "Ninja"
        missing += [] if shutil.which("ninja", path=path) else ["ninja"]
    if missing:
        report(Step(f"downloading {' and '.join(missing)} from your package index"))
        tools = work / "tools"
        tools.mkdir()
        index.install_wheels(missing, tools)
        path = os.pathsep.join([*(str(tools / each) for each in ("cmake/data/bin", "bin", "Scripts")), path])
    return defaults | os.environ | {"PATH": path, "NINJA_STATUS": "[%f/%t] "}


def _cmake_version(path: str) -> tuple[int, ...]:
    if not (cmake := shutil.which("cmake", path=path)):
        return ()
    said = subprocess.run([cmake, "--version"], capture_output=True, errors="replace", check=False).stdout
    return tuple(map(int, found.groups())) if (found := re.search(r"(\d+)\.(\d+)", said)) else ()
