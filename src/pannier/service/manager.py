"""What the service managers have in common."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from pannier.errors import PannierError
from pannier.private_files import write_private


class Manager(Protocol):
    """One system's way to keep a user's program running from login."""

    log: str  # a file, or the command that shows the log

    def install(self, settings_file: Path) -> None:
        """Register the service and start it, in place of any earlier one."""

    def uninstall(self) -> None: ...

    def is_installed(self) -> bool: ...

    def is_running(self) -> bool: ...


def service_command(*arguments: str, python: str = sys.executable) -> list[str]:
    return [python, "-P", "-m", "pannier", "service", *arguments]


@contextmanager
def written(path: Path, content: bytes) -> Iterator[None]:
    """Write a file that is the user's alone. If the block fails, the file is put back as it was."""
    before = path.read_bytes() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    write_private(path, content)
    try:
        yield
    except BaseException:
        if before is None:
            path.unlink()
        else:
            write_private(path, before)
        raise


def control(*command: str, remedy: str | None = None) -> str:
    """Run a manager's tool and return what it prints. A failure is an error only if a remedy is given."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if not done.returncode:
            return done.stdout
        cause = done.stderr.strip() or f"status {done.returncode}"
    except FileNotFoundError:
        cause = "there is no such program"
    if remedy:
        raise PannierError(f"`{' '.join(command)}` failed ({cause}); {remedy}")
    return ""
