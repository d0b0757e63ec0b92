"""How an installation says where it is, and runs the programs that it needs."""

import re
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pannier.errors import PannierError

_SHOWN_LINES = 12
_ERROR = re.compile(r"^ERROR|^CMake Error|\berror( [A-Z]+\d+)?:")  # pip, CMake, compilers


@dataclass(frozen=True, slots=True)
class Step:
    """A line for the user. With a total, it is a bar."""

    status: str
    total: int = 0
    completed: int = 0
    unit: str = "bytes"


Report = Callable[[Step], None]


class ProgramError(PannierError):
    """A program failed. The message holds its first error, or else its last lines."""


def run(
    name: str,
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    folder: Path,
    on_line: Callable[[str], None] = lambda line: None,
) -> None:
    """Run a program to its end. Its output is a pipe, so that it also ends when this process is killed."""
    tail = deque[str](maxlen=_SHOWN_LINES)
    from_error: list[str] = []  # other compilers go on printing warnings after one has failed
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as child:
        assert child.stdout
        for line in child.stdout:
            on_line(line)
            if line.strip():
                tail.append(f"    {line.rstrip()[:300]}")
                if len(from_error) < _SHOWN_LINES and (from_error or _ERROR.search(line)):
                    from_error.append(tail[-1])
    if child.returncode:
        raise ProgramError("\n".join([f"{name} failed:", *(from_error or tail)]))
