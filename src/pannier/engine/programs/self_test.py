"""The child that checks a build of llama.cpp. A check that fails raises, or crashes this process."""

import sys
from pathlib import Path

import msgspec

from pannier import child
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import BASICS, ESTIMATES, NO_ROOM, Capability, Report
from pannier.engine.llama.self_test import basics, private, ranking
from pannier.engine.llama.self_test.toys import Toys
from pannier.errors import RunnerError

_CHECKS = {
    BASICS: basics.check,
    ESTIMATES: basics.check_log,
    Capability.GRAPH_HOOKS: private.check_graph_hooks,
    Capability.MEMORY_BREAKDOWN: private.check_memory_breakdown,
    Capability.STAND_INS: private.check_stand_ins,
    Capability.PROJECTOR_USAGE: private.check_projector_usage,
    Capability.DEVICE_SAMPLING: ranking.check,
    Capability.WORKER_LIMIT: private.check_worker_limit,
}


def answer(line: bytes) -> Report:
    """Each check may use its own capability, and no other."""
    check, folder = msgspec.json.decode(line, type=tuple[str, str])
    capabilities.assume(Report("", "", {each: "" for each in Capability if each != check}))
    try:
        _CHECKS[check](Toys(Path(folder)))
    except OSError, MemoryError:
        sys.exit(NO_ROOM)
    except (ValueError, TypeError, IndexError, OverflowError, RuntimeError) as error:  # what misread memory leads to
        raise RunnerError(str(error)) from error
    return Report(basics.version(), capabilities.current_key())


if __name__ == "__main__":
    child.serve(answer)
