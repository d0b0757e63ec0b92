"""The parent's end of the program that runs Ray."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from pannier.cluster.ray import environment
from pannier.cluster.ray.order import Order, Outcome
from pannier.lifeline import OWN_GROUP

_LAST_WORDS_CHARS = 500


class RayProcess:
    def __init__(self, order: Order) -> None:
        folder = Path(order.folder)
        self._log = folder / "ray.log"
        command = sys.executable, "-P", "-m", "pannier.cluster.ray.program", msgspec.json.encode(order).decode()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment.for_ray(folder, os.environ),
                **OWN_GROUP,
            )

    def outcome(self) -> Outcome:
        """Wait until Ray has started, or has not."""
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return msgspec.json.decode(line, type=Outcome)
        return Outcome("failed", f"Ray ended: {self._log.read_text(errors='replace')[-_LAST_WORDS_CHARS:].strip()}")

    def wait(self) -> None:
        self._process.wait()

    def close(self) -> None:
        """End every process under it, the runners included."""
        family: list[psutil.Process] = []
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(self._process.pid).children(recursive=True)
        with self._process:
            self._process.kill()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
