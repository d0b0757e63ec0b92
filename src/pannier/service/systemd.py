"""Linux: a unit of the user's own systemd."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pannier.service import saved
from pannier.service.manager import control, service_command, written

_NAME = "pannier.service"
_REMEDY = "log in as this user on a system with systemd, or run `pannier serve` yourself"
_UNIT = """\
# Written by `pannier service install`.

[Unit]
Description=Pannier model server
StartLimitIntervalSec=60
StartLimitBurst=5

[Service]
Type=exec
# The colon keeps systemd from expanding variables.
ExecStart=:{command}
ExecReload=kill -HUP $MAINPID
Restart=on-failure
RestartSec=3
# SIGTERM goes to the server alone: its runners must live while open requests finish.
KillMode=mixed
# The server replaces a runner that the kernel kills for memory; systemd would stop the whole service.
OOMPolicy=continue
LimitNOFILE=65536
# A core file would hold prompts.
LimitCORE=0

[Install]
WantedBy=default.target
"""


def unit(command: Sequence[str]) -> str:
    return _UNIT.format(command=" ".join(map(_quoted, command)))


def _quoted(word: str) -> str:
    escaped = re.sub(rb"[^ -~]|[\"'\\]", lambda match: b"\\x%02x" % match[0][0], os.fsencode(word))
    return f'"{escaped.decode().replace("%", "%%")}"'


class Systemd:
    log = "journalctl --user -u pannier"

    def __init__(self) -> None:
        # systemd links it into its own folder, which depends on systemd's environment and not on this one.
        self._unit = saved.folder() / _NAME

    def install(self, settings_file: Path) -> None:
        with written(self._unit, unit(service_command("run", str(settings_file))).encode()):
            control("systemctl", "--user", "enable", str(self._unit), remedy=_REMEDY)
        control("systemctl", "--user", "reset-failed", _NAME)
        control("systemctl", "--user", "restart", _NAME, remedy=f"see `{self.log}`")

    def uninstall(self) -> None:
        control("systemctl", "--user", "stop", _NAME)
        control("systemctl", "--user", "disable", _NAME, remedy=_REMEDY)
        self._unit.unlink()

    def is_installed(self) -> bool:
        return self._unit.exists()

    def is_running(self) -> bool:
        return bool(control("systemctl", "--user", "is-active", _NAME))
