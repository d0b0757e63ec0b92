"""Asks llguidance whether a grammar compiles. It runs in a child, since a client's schema may crash or hang it."""

import json
import subprocess
import sys
import threading
from contextlib import suppress

from pannier.errors import InvalidRequestError

DEADLINE_S = 20.0


class Checker:
    """The child is started when it is first needed, and ends when its pipe closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.child: subprocess.Popen[bytes] | None = None

    def complaint(self, lark: str) -> str:
        """Blocks. Empty if the grammar compiles."""
        with self._lock:
            if self.child and self.child.poll() is not None:
                self._end(self.child)
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            child = self.child = self.child or subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
            assert child.stdin and child.stdout
            watchdog = threading.Timer(DEADLINE_S, child.kill)
            watchdog.daemon = True
            watchdog.start()
            with suppress(BrokenPipeError):
                child.stdin.write(json.dumps(lark).encode() + b"\n")
                child.stdin.flush()
            line = child.stdout.readline()
            watchdog.cancel()
            if not line.endswith(b"\n"):
                self._end(child)
                raise InvalidRequestError(
                    f"the schema crashed its compiler or took it over {DEADLINE_S:g} s; simplify the schema"
                )
            return str(json.loads(line))

    def _end(self, child: subprocess.Popen[bytes]) -> None:
        self.child = None
        with suppress(BrokenPipeError), child:
            child.kill()


def _serve() -> None:
    from llguidance import LLMatcher

    for line in sys.stdin.buffer:
        failed, messages = LLMatcher.validate_grammar_with_warnings(json.loads(line))
        print(json.dumps(messages[0] if failed else ""), flush=True)


if __name__ == "__main__":
    _serve()
