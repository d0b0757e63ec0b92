"""Asking a child process to measure a model. Nothing native is imported here, so no file can hurt the asker."""

import os
from collections.abc import Mapping

from msgspec import Struct

from pannier.child import Child, ChildFailedError
from pannier.errors import RunnerError
from pannier.planner.blame import cause
from pannier.planner.plan import ContextShape, Draft, Files, Placement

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


class AskDraft(AskUsage, frozen=True, tag=True, array_like=True):
    """What a draft adds to that usage."""

    draft: Draft
    identity: str  # of the draft's files, so that an answer is not remembered for other ones


Question = AskTraits | AskAccepts | AskSurvey | AskUsage | AskDraft


class DryRunner:
    """A child that answers questions about one model."""

    def __init__(self, files: Files, environment: Mapping[str, str]) -> None:
        self._files = files
        self._child = Child("pannier.engine.programs.dry_run", {**os.environ, **environment})

    def ask(self, question: Question) -> bytes:
        """The answer as JSON. Raises RunnerError if llama.cpp refuses the model, dies or hangs."""
        try:
            return self._child.ask((self._files, question), DEADLINE_S)
        except ChildFailedError as error:
            why = f"no answer in {DEADLINE_S} s" if error.late else cause(error.last_words)
            raise RunnerError(f"llama.cpp failed while measuring the model: {why}") from None

    def close(self) -> None:
        self._child.close()
