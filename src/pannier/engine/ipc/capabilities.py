"""What a build of llama.cpp can do beyond its public interface, proven once by a self-test in a child."""

import enum
import hashlib
import os
import platform
import tempfile
import zlib
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from pannier import __version__, llama_build, remembering
from pannier.child import Child, ChildFailedError
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.errors import RunnerError
from pannier.planner.blame import cause
from pannier.settings import Settings

DEADLINE_S = 120  # for one check; they take milliseconds, but the first also loads the GPU's libraries
REPORT_NAME = "pannier-self-test.json"
BASICS, ESTIMATES = "basics", "estimates"  # the checks that are not capabilities
NO_ROOM = 75  # the exit status of a child that had too little disk or memory to do its check

_KILLED = -9
_PACKAGE = Path(__file__).parents[2]
_CHECKED_SOURCES = "engine/llama/*.h", "kernels/*.py"


class Capability(enum.StrEnum):
    """In the order of their checks. A worker's limit is last, since it stays on the device."""

    GRAPH_HOOKS = "graph hooks"
    MEMORY_BREAKDOWN = "memory breakdown"
    STAND_INS = "stand-in devices"
    PROJECTOR_USAGE = "projector usage"
    DEVICE_SAMPLING = "device sampling"
    WORKER_LIMIT = "worker limit"

    @property
    def loss(self) -> str:
        """A sentence on what a build without it loses."""
        return _LOSSES[self]


_LOSSES = {
    Capability.GRAPH_HOOKS: "Models run on the CPU at about half the speed.",
    Capability.MEMORY_BREAKDOWN: "Memory is estimated on the high side, so fewer layers may go on a GPU.",
    Capability.STAND_INS: "Plans for workers and absent GPUs are estimated on the high side.",
    Capability.PROJECTOR_USAGE: "The first plan of a vision model takes longer, since it loads the projector.",
    Capability.DEVICE_SAMPLING: "The host reads all logits, which slows many answers at once on a worker.",
    Capability.WORKER_LIMIT: "`pannier worker` does not start.",
}


class Report(msgspec.Struct, frozen=True):
    """The outcome of a self-test that the build passed."""

    version: str  # llama.cpp's own
    key: str  # of the build and the Pannier that it holds for
    missing: dict[Capability, str] = {}  # with how each check failed

    def warnings(self) -> list[str]:
        return [f"this build of llama.cpp failed the check of its {each}. {each.loss}" for each in self.missing]


class UnfitBuildError(RunnerError):
    """The build cannot run models correctly at all."""

    def __init__(self, folder: Path, failure: str) -> None:
        self.failure = failure.partition("; run `")[0]
        super().__init__(
            f"the llama.cpp in {folder} failed its self-test ({self.failure}); "
            f"Pannier {__version__} is made for {llama_build.pin().tag}: "
            "run `pannier engine install` without PANNIER_ENGINE, or update Pannier"
        )


_current: Report | None = None


def has(capability: Capability) -> bool:
    return capability not in of_current_build().missing


def of_current_build() -> Report:
    """Remembered for as long as the libraries and Pannier stay the same. A failure is raised, and tried again."""
    global _current
    _current = _current or _remembered() or self_test(llama_build.folder())
    return _current


def assume(report: Report) -> None:
    """For the self-test's own child, which must try what is not proven yet."""
    global _current
    _current = report


def current_key() -> str:
    sources = [zlib.crc32(path.read_bytes()) for each in _CHECKED_SOURCES for path in sorted(_PACKAGE.glob(each))]
    facts = __version__, platform.machine(), llama_build.fingerprint(), sources
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def self_test(folder: Path) -> Report:
    """Check the build in a folder, on the CPU, and remember the report."""
    libraries = llama_build.libraries_in(folder)
    with (
        tempfile.TemporaryDirectory(prefix="pannier-", ignore_cleanup_errors=True) as scratch,
        closing(_Examiner(folder, scratch)) as examiner,
    ):
        if failure := examiner.failure(BASICS):
            raise UnfitBuildError(folder, failure)
        report = msgspec.json.decode(examiner.last_answer, type=Report)
        missing = {each: failure for each in Capability if (failure := examiner.failure(each))}
        if Capability.MEMORY_BREAKDOWN in missing and (failure := examiner.failure(ESTIMATES)):
            raise UnfitBuildError(folder, failure)
    report = msgspec.structs.replace(report, missing=missing)
    remembering.save_in_one(_report_paths(libraries["llama"].parent, report.key), msgspec.json.encode(report))
    return report


class _Examiner:
    """Runs checks in a child, and in a new one after each failure, which may have damaged its memory."""

    def __init__(self, folder: Path, scratch: str) -> None:
        self._environment = {**PROCESS_ENVIRONMENT, **os.environ, "PANNIER_ENGINE": str(folder.absolute())}
        self._environment["PANNIER_KERNELS"] = "0"  # their check puts them in itself, whether or not they win
        self._child: Child | None = None
        self._scratch = scratch
        self.last_answer = b""

    def failure(self, check: str) -> str:
        """Empty if the check passes."""
        self._child = self._child or Child("pannier.engine.programs.self_test", self._environment)
        try:
            self.last_answer = self._child.ask((check, self._scratch), DEADLINE_S)
            return ""
        except RunnerError as error:
            failure = str(error)
        except ChildFailedError as error:
            if error.late or error.status in (_KILLED, NO_ROOM):  # says more of the machine than of the build
                raise RunnerError(
                    "the self-test of llama.cpp ran out of time, memory or temporary space; free some and try again"
                ) from None
            failure = f"it crashed with status {error.status}: {cause(error.last_words)}"
        self.close()
        return failure

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


def _remembered() -> Report | None:
    key = current_key()
    for path in _report_paths(llama_build.libraries()["llama"].parent, key):
        with suppress(OSError, msgspec.DecodeError):
            if (report := msgspec.json.decode(path.read_bytes(), type=Report)).key == key:
                return report
    return None


def folders() -> list[Path]:
    """Where what is found out about the current build is kept: in the first of them that can be written to."""
    return _folders(llama_build.libraries()["llama"].parent)


def _folders(beside: Path) -> list[Path]:
    """Beside the libraries it moves with them and serves every user. The cache is for a read-only build."""
    return [beside, Settings.from_env().cache_dir / "self-tests"]


def _report_paths(beside: Path, key: str) -> list[Path]:
    beside, cache = _folders(beside)
    return [beside / REPORT_NAME, cache / f"{key}.json"]
