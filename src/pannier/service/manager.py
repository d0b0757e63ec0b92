"""What the service managers have in common."""

import subprocess
import sys
from pathlib import Path
from typing import Protocol

from pannier.errors import PannierError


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
