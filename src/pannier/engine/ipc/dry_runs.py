"""Asking a child process to measure a model. Nothing native is imported here, so no file can hurt the asker."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from pannier.errors import RunnerError
from pannier.planner.blame import cause
from pannier.planner.plan import ContextShape, Files, Placement

DEADLINE_S = 120  # for one answer; most take milliseconds, but a driver may be compiling its kernels

# Device ids that begin so are played by stand-ins.
CARD_STAND_IN = "card-stand-in-"
WORKER_STAND_IN = "worker-stand-in-"


class AskTraits(Struct, frozen=True, tag=True, array_like=True):
    pass


class AskAccepts(Struct, frozen=True, tag=True, array_like=True):
    cache_type: str


class AskSurvey(Struct, frozen=True, tag=True, array_like=True):
    shape: ContextShape


class AskUsage(Struct, frozen=True, tag=True, array_like=True):
    placement: Placement
    shape: ContextShape


Question = AskTraits | AskAccepts | AskSurvey | AskUsage


class Reply(Struct):
    answer: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class DryRunner:
    """A child that answers questions about one model, a line of JSON each."""

    def __init__(self, files: Files, environment: Mapping[str, str]) -> None:
        self._files = files
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pannier.engine.programs.dry_run"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
        )

    def ask(self, question: Question) -> bytes:
        """The answer as JSON. Raises RunnerError if llama.cpp refuses the model, dies or hangs."""
        assert self._process.stdin and self._process.stdout
        deadline = time.monotonic() + DEADLINE_S
        watchdog = threading.Timer(DEADLINE_S, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode((self._files, question)) + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        timed_out = time.monotonic() >= deadline
        watchdog.cancel()
        if not line.endswith(b"\n"):
            why = f"no answer in {DEADLINE_S} s" if timed_out else cause(self._last_words())
            raise RunnerError(f"llama.cpp failed while measuring the model: {why}")
        reply = msgspec.json.decode(line, type=Reply)
        if reply.error is not None:
            raise RunnerError(reply.error)
        return bytes(reply.answer)

    def close(self) -> None:
        """End the child. When this returns, whatever it held on a card is free again."""
        self._process.kill()
        with suppress(BrokenPipeError), self._process, self._log:
            pass

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        return "\n".join(self._log.read().decode(errors="replace").splitlines()[-3:])
