"""Windows: an entry in the user's Run key, which needs no administrator.

Windows only starts such a program. A supervisor therefore keeps the log, hides the console and restarts the server.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

from pannier.errors import PannierError
from pannier.service import saved
from pannier.service.manager import service_command

assert sys.platform == "win32"

import winreg  # noqa: E402

RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
_NAME = "Pannier"
_LONGEST_ENTRY = 260
_RESTART_S = 3
_QUICK_FAILURE_S, _MOST_QUICK_FAILURES = 60, 5


class RunKey:
    def __init__(self) -> None:
        self.log = str(_log_path())

    def install(self, settings_file: Path) -> None:
        """The supervisor finds the settings itself, which keeps the entry short."""
        command = service_command("supervise", python=str(Path(sys.executable).with_name("pythonw.exe")))
        if len(entry := subprocess.list2cmdline(command)) > _LONGEST_ENTRY:
            raise PannierError(
                f"Windows ignores a start-up command as long as {entry}; install Pannier in a short path"
            )
        self._stop()
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            winreg.SetValueEx(key, _NAME, 0, winreg.REG_SZ, entry)
        nothing = subprocess.DEVNULL
        subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, cwd=Path.home())

    def uninstall(self) -> None:
        self._stop()
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            winreg.DeleteValue(key, _NAME)

    def is_installed(self) -> bool:
        with suppress(FileNotFoundError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            return bool(winreg.QueryValueEx(key, _NAME)[0])
        return False

    def is_running(self) -> bool:
        return _supervisor() is not None

    def _stop(self) -> None:
        if supervisor := _supervisor():
            with suppress(psutil.NoSuchProcess):
                followers = supervisor.children(recursive=True)
                supervisor.kill()
                psutil.wait_procs([supervisor, *followers], timeout=10)
        _identity_path().unlink(missing_ok=True)


def supervise() -> None:
    """Run the server until it ends of its own will, or fails at once time after time. It ends with this process."""
    if _supervisor():
        return
    log_path = _log_path()
    log_path.parent.mkdir(parents=True, exist_ok=True)
    _identity_path().write_text(_identity(psutil.Process()))
    with suppress(OSError):
        log_path.replace(log_path.with_suffix(".old.log"))
    python = str(Path(sys.executable).with_name("python.exe"))
    command = service_command("run", "--supervised", str(saved.default_path()), python=python)
    failures = 0
    while failures < _MOST_QUICK_FAILURES:
        started = time.monotonic()
        with (
            log_path.open("ab") as log,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=Path.home(),
                creationflags=subprocess.CREATE_NO_WINDOW,
            ) as server,
        ):
            if not server.wait():
                return
        failures = failures + 1 if time.monotonic() - started < _QUICK_FAILURE_S else 0
        time.sleep(_RESTART_S)


def _supervisor() -> psutil.Process | None:
    with suppress(OSError, ValueError, psutil.Error):
        noted = _identity_path().read_text()
        if _identity(process := psutil.Process(int(noted.partition(" ")[0]))) == noted:
            return process
    return None


def _identity(process: psutil.Process) -> str:
    """With its time of birth, since Windows soon gives a process's number to another."""
    return f"{process.pid} {process.create_time()}"


def _identity_path() -> Path:
    return _log_path().with_name("supervisor.pid")


def _log_path() -> Path:
    return platformdirs.user_log_path("pannier", appauthor=False) / "server.log"
