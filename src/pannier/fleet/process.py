"""The server's end of a runner: its process, its pipes and its log."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import psutil

from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.engine.ipc import protocol
from pannier.lifeline import OWN_GROUP, own_python

_LOG_TAIL_BYTES = 16 << 10
_native_log = logging.getLogger("pannier.llama")


class RunnerProcess(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.listener: Callable[[protocol.Report], None] = lambda report: None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._incoming = bytearray()
        self._log = bytearray()

    @classmethod
    async def start(cls) -> RunnerProcess:
        python, environment = own_python({**PROCESS_ENVIRONMENT, **os.environ})
        command = (python, "-P", "-m", "pannier.engine.programs.runner")
        # In a group of its own, Ctrl+C reaches only the server, which lets the answers finish.
        _, process = await asyncio.get_running_loop().subprocess_exec(cls, *command, env=environment, **OWN_GROUP)
        return process

    @property
    def log(self) -> str:
        """The end of what llama.cpp wrote."""
        return self._log.decode(errors="replace")

    @property
    def killed(self) -> bool:
        """By a signal that leaves its log with nothing to say about it."""
        return sys.platform != "win32" and self._transport.get_returncode() == -signal.SIGKILL

    @property
    def fate(self) -> str:
        code = self._transport.get_returncode() or 0
        return f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def activity(self) -> object:
        """Stays the same only while the process is blocked."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return process.cpu_times()[:2], process.num_ctx_switches()
        return None

    def send(self, command: protocol.Command) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(protocol.frame(command))

    def kill(self) -> None:
        if not self.ended.done():
            with suppress(ProcessLookupError):
                self._transport.kill()

    async def stop(self) -> None:
        """Its memory is back when this returns."""
        self.kill()
        await asyncio.shield(self.ended)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        self.pid = self._transport.get_pid()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            _native_log.debug("%s", data.decode(errors="replace").rstrip())
            self._log += data
            del self._log[:-_LOG_TAIL_BYTES]
            return
        self._incoming += data
        try:
            self._read_reports()
        except Exception:  # a report is lost, so nothing that waits for this runner could be trusted to end
            logging.getLogger("pannier.fleet").exception("A runner's report hit a bug, so the runner is replaced.")
            self._incoming.clear()
            self.kill()

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has been reaped, and its last words read."""
        self._transport.close()
        self.ended.set_result(None)

    def _read_reports(self) -> None:
        incoming = self._incoming
        while len(incoming) >= (end := protocol.LENGTH_BYTES + int.from_bytes(incoming[: protocol.LENGTH_BYTES])):
            report = protocol.REPORTS.decode(incoming[protocol.LENGTH_BYTES : end])
            del incoming[:end]
            self.listener(report)
