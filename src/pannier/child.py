"""Asking a child process, so that what may crash or hang does neither to the asker. Each message is a line of JSON."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from pannier.errors import PannierError, RunnerError
from pannier.lifeline import OWN_GROUP, own_python

_TICKS = 20  # a deadline is waited out in parts, so a pause of this process uses up only one of them


class _Reply(msgspec.Struct):
    answer: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class ChildFailedError(Exception):
    """The child died, or was killed for being late. The asker says what that means to the user."""

    def __init__(self, *, late: bool, status: int, last_words: str) -> None:
        super().__init__(last_words)
        self.late, self.status, self.last_words = late, status, last_words


class Child:
    """A module of Pannier's in a process of its own, for one thread at a time. Its asker must close it."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        python, environment = own_python(os.environ if environment is None else environment)
        command, pipe = [python, "-P", "-m", module], subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, **OWN_GROUP
        )

    def ask(self, question: object, deadline_s: float) -> bytes:
        """The answer, as JSON, of a child that calls `serve`. Its refusal is raised as a RunnerError."""

        def exchange() -> bytes | None:
            assert self.process.stdin and self.process.stdout
            with suppress(OSError):  # it has died, which the read shows
                self.process.stdin.write(msgspec.json.encode(question) + b"\n")
                self.process.stdin.flush()
            line: bytes = self.process.stdout.readline()
            return line if line.endswith(b"\n") else None

        reply = msgspec.json.decode(self._in_time(exchange, deadline_s), type=_Reply)
        if reply.error is not None:
            raise RunnerError(reply.error)
        return bytes(reply.answer)

    def last_line(self, deadline_s: float) -> bytes:
        """What a child that is asked nothing prints last, before it exits."""

        def read() -> bytes | None:
            output: bytes = self.process.communicate()[0]
            return None if self.process.returncode else output.strip().rpartition(b"\n")[2]

        return self._in_time(read, deadline_s)

    def close(self) -> None:
        """End the child. When this returns, whatever it held on a card is free again."""
        self.process.kill()
        with suppress(OSError), self._log, self.process:
            pass

    def _in_time(self, read: Callable[[], bytes | None], deadline_s: float) -> bytes:
        done, late = threading.Event(), threading.Event()

        def watch() -> None:
            if not any(done.wait(deadline_s / _TICKS) for _ in range(_TICKS)):
                late.set()
                self.process.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            if (found := read()) is not None:
                return found
            status = self.process.wait()
        finally:
            done.set()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_words = "\n".join(self._log.read().decode(errors="replace").splitlines()[-3:])
        raise ChildFailedError(late=late.is_set(), status=status, last_words=last_words)


def serve(answer: Callable[[bytes], object]) -> None:
    """The child's side: answer each question until the pipe closes. A PannierError refuses that one question."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get into the replies
    for line in sys.stdin.buffer:
        try:
            reply = _Reply(msgspec.Raw(msgspec.json.encode(answer(line))))
        except PannierError as error:
            reply = _Reply(error=str(error))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()
