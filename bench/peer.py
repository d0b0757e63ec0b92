"""Builds llama-server from the pinned source, with the options of Pannier's own build."""

import os
import subprocess
import sys

import platformdirs

from pannier import llama_build
from pannier.cli.first_use import showing_steps
from pannier.installer import building, source

_ON = ("LLAMA_BUILD_COMMON", "LLAMA_BUILD_TOOLS")
_OFF = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL")


def llama_server():
    build = platformdirs.user_cache_path("pannier-bench") / llama_build.pin().tag
    program = build / "bin" / "llama-server"
    if not program.exists():
        with showing_steps() as report:
            tree = source.fetch(report)
        options = building.options(None, os.environ.get("CMAKE_ARGS", ""))
        options += [*(f"-D{name}=ON" for name in _ON), *(f"-D{name}=OFF" for name in _OFF)]
        _run("cmake", "-S", tree, "-B", build, *options)
        _run("cmake", "--build", build, "--target", "llama-server", "-j", str(os.cpu_count()))
    return program


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)
