"""The server's end of a runner: its process, its messages, and a watch on its progress."""

import asyncio
import itertools
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Output

Result = Output | protocol.Reply

_LOG_TAIL_BYTES = 16 << 10
_SLOW_FACTOR = 10  # how much longer than usual a step may take before it counts as a stall
_native_log = logging.getLogger("pannier.llama")


class RunnerLostError(Exception):
    """The runner ended before it answered. Another can be asked."""


class Channel:
    """The results of one request, in order."""

    def __init__(self, request_id: int) -> None:
        self.id = request_id
        self.results: deque[Result] = deque()
        self.cells = 0  # that the request takes of the pool
        self.answering = False
        self.lost = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, result: Result) -> None:
        if isinstance(result, Output):
            self.cells += len(result.tokens)
            self.answering = True
        self.results.append(result)
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def get(self) -> Result:
        while not self.results:
            if self.lost:
                raise RunnerLostError
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        result = self.results.popleft()
        if isinstance(result, protocol.Refused):
            raise result.exception()
        return result


class RunnerProcess(asyncio.SubprocessProtocol):
    MAX_UNREAD = 2048  # results of one request; past that it is set aside until its client reads again

    def __init__(self) -> None:
        self.listener: Callable[[protocol.Report], None] = lambda report: None
        self.channels: dict[int, Channel] = {}
        self.patience_s = float("inf")
        self.owes_report = False  # besides the results of its channels
        self.excused = False  # while it waits for the server
        self.stalled = False
        self.stopped = False  # on purpose
        self.failure: protocol.Failed | None = None
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._ids = itertools.count()
        self._incoming = bytearray()
        self._log = bytearray()
        self._writable = asyncio.Event()
        self._writable.set()
        self._heard_at = self._loop.time()
        self._slowest_s = 0.0
        self._slow = False

    @classmethod
    async def start(cls) -> "RunnerProcess":
        environment = {**PROCESS_ENVIRONMENT, **os.environ}
        command = (sys.executable, "-P", "-m", "pannier.engine.programs.runner")
        # In a session of its own, Ctrl+C reaches only the server, which lets the answers finish.
        _, process = await asyncio.get_running_loop().subprocess_exec(
            cls, *command, env=environment, start_new_session=True
        )
        return process

    @property
    def log(self) -> str:
        """The end of what llama.cpp wrote."""
        return self._log.decode(errors="replace")

    @property
    def killed(self) -> bool:
        """From outside, so that its log has nothing to say about it."""
        return self._transport.get_returncode() == -signal.SIGKILL

    @property
    def fate(self) -> str:
        code = self._transport.get_returncode() or 0
        if self.stalled:
            return "made no progress and was killed"
        if self.failure:
            return f"failed ({self.failure.reason})"
        return f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def send(self, command: protocol.Command) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(protocol.frame(command))

    async def send_when_writable(self, command: protocol.Command) -> None:
        await self._writable.wait()
        self.send(command)

    def expect_report(self) -> None:
        self.restart_watch()
        self.owes_report = True

    def restart_watch(self) -> None:
        self._heard_at = self._loop.time()

    def open(self) -> Channel:
        if not self.channels:
            self.restart_watch()
        channel = Channel(next(self._ids))
        channel.lost = self.ended.done()
        self.channels[channel.id] = channel
        return channel

    def close(self, channel: Channel) -> None:
        """Cancel the request, if it is still running."""
        if self.channels.pop(channel.id, None):
            self.send(protocol.Cancel(channel.id))

    def kill(self) -> None:
        if not self.ended.done():
            with suppress(ProcessLookupError):
                self._transport.kill()

    def quit(self, grace_s: float) -> None:
        """End the process, after time to save its prefixes if any is given."""
        self.stopped = True
        if grace_s:
            self.send(protocol.Quit())
            deadline = self._loop.call_later(grace_s, self.kill)
            self.ended.add_done_callback(lambda _: deadline.cancel())
        else:
            self.kill()

    async def stop(self, grace_s: float = 0) -> None:
        """Its memory is back when this returns."""
        self.quit(grace_s)
        await asyncio.shield(self.ended)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        self.pid = self._transport.get_pid()
        self._watch()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            _native_log.debug("%s", data.decode(errors="replace").rstrip())
            self._log += data
            del self._log[:-_LOG_TAIL_BYTES]
            return
        incoming = self._incoming
        incoming += data
        while len(incoming) >= (end := protocol.LENGTH_BYTES + int.from_bytes(incoming[: protocol.LENGTH_BYTES])):
            report = protocol.REPORTS.decode(incoming[protocol.LENGTH_BYTES : end])
            del incoming[:end]
            self._receive(report)

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has been reaped, and its last words read."""
        self._transport.close()
        self._timer.cancel()
        self._writable.set()
        self.ended.set_result(None)
        for channel in self.channels.values():
            channel.lost = True
            channel.wake()

    def _receive(self, report: protocol.Report) -> None:
        if isinstance(report, protocol.Stepped):
            self._progressed(slow=False)
            for request_id, output in report.outputs:
                self._dispatch(request_id, output, last=output.ending is not None)
        elif isinstance(report, protocol.Reply):
            self._dispatch(report.id, report, last=True)
        elif isinstance(report, protocol.Progress):
            self._progressed(report.slow)
        elif isinstance(report, protocol.Failed):
            self.failure = report
        else:
            self.restart_watch()
            self.listener(report)

    def _dispatch(self, request_id: int, result: Result, last: bool) -> None:
        if channel := self.channels.get(request_id):
            channel.put(result)
            if last:
                del self.channels[request_id]
            elif len(channel.results) >= self.MAX_UNREAD:
                channel.lost = True
                self.close(channel)

    def _progressed(self, slow: bool) -> None:
        now = self._loop.time()
        if self.channels and not self.owes_report:
            self._slowest_s = max(now - self._heard_at, 0.99 * self._slowest_s)
        self._heard_at, self._slow = now, slow

    def _watch(self) -> None:
        allowed = max(self.patience_s * (_SLOW_FACTOR if self._slow else 1), _SLOW_FACTOR * self._slowest_s)
        if self.excused or not (self.channels or self.owes_report):
            self.restart_watch()
        elif self._loop.time() - self._heard_at > allowed:
            self.stalled = True
            self.kill()
        self._timer = self._loop.call_later(min(1.0, self.patience_s / 4), self._watch)
