"""macOS: a launch agent."""

import os
import plistlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pannier.service.manager import control, service_command, written

assert sys.platform != "win32"

_LABEL = "pannier.server"
_STOP_S = 45  # longer than the default PANNIER_DRAIN_TIMEOUT


def agent(command: Sequence[str], log: str) -> bytes:
    return plistlib.dumps(
        {
            "Label": _LABEL,
            "ProgramArguments": list(command),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ProcessType": "Interactive",  # launchd throttles the processor and the disk for any other kind
            "ExitTimeOut": _STOP_S,
            "SoftResourceLimits": {"NumberOfFiles": 10240, "Core": 0},
            "StandardOutPath": log,
            "StandardErrorPath": log,
        }
    )


class Launchd:
    def __init__(self) -> None:
        library = Path.home() / "Library"
        self.log = str(library / "Logs" / "pannier" / "server.log")
        self._agent = library / "LaunchAgents" / f"{_LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{_LABEL}"

    def install(self, settings_file: Path) -> None:
        self._unload()
        Path(self.log).parent.mkdir(parents=True, exist_ok=True)
        with written(self._agent, agent(service_command("run", str(settings_file)), self.log)):
            control("launchctl", "enable", self._target)
            remedy = "log in at the Mac's own screen as this user, without sudo, and try again"
            control("launchctl", "bootstrap", self._domain, str(self._agent), remedy=remedy)

    def uninstall(self) -> None:
        self._unload()
        self._agent.unlink()

    def is_installed(self) -> bool:
        return self._agent.exists()

    def is_running(self) -> bool:
        return "state = running" in control("launchctl", "print", self._target)

    def _unload(self) -> None:
        """launchctl returns while the server still drains, and refuses the same label until that is over."""
        control("launchctl", "bootout", self._target)
        deadline = time.monotonic() + _STOP_S + 5
        while control("launchctl", "print", self._target) and time.monotonic() < deadline:
            time.sleep(0.2)
