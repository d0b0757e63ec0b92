"""Whether an engine works on this machine. It is loaded only in children, which it may crash."""

import os
import subprocess
import sys
from pathlib import Path

from pannier import llama_build
from pannier.errors import PannierError


def self_test(libraries: Path) -> None:
    llama_build.libraries_in(libraries)
    if _probe(libraries).returncode:
        raise PannierError("it fails to start")


def finds_gpu(libraries: Path) -> bool:
    return _probe(libraries).stdout.strip().endswith("}]")


def _probe(libraries: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "pannier.engine.programs.probe"]
    environment = os.environ | {"PANNIER_ENGINE": str(libraries)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
