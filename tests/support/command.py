"""The real `pannier` command, run as a user would: through pipes, or on a terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

PANNIER = [sys.executable, "-P", "-m", "pannier"]
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


def pannier(env, *args, stdin="", status=0, cwd=None):
    """Run the command and check its exit status. The result has `.stdout` and `.stderr`."""
    command = [*PANNIER, *map(str, args)]
    done = subprocess.run(command, env=env, input=stdin, cwd=cwd, capture_output=True, encoding="utf-8", timeout=240)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


class Terminal:
    """Use in a `with`. `.raw` is everything that the command has written."""

    def __init__(self, env, *args):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        # The command must own the terminal, or Ctrl+C would send it no signal.
        own = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"
        env = env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": "", "COLUMNS": "100"}
        self.process = subprocess.Popen([sys.executable, "-c", own, *PANNIER, *args], env=env, stdin=slave)
        os.close(slave)
        self.raw = b""
        self._seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        """Wait for the text, and return what was shown since the last call, up to it, without escapes."""
        deadline = time.monotonic() + 60
        while text not in (shown := _ESCAPE.sub("", self.raw.decode(errors="ignore"))[self._seen :]):
            ready, *_ = select.select([self._master], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"{text!r} never came after:\n{shown}"
            try:
                self.raw += os.read(self._master, 65536)
            except OSError:
                raise AssertionError(f"the command ended without {text!r} after:\n{shown}") from None
        before = shown.partition(text)[0]
        self._seen += len(before) + len(text)
        return before

    def enter(self, keys, answer):
        """At the next empty prompt, type a line and wait for the answer."""
        self.expect("Send a message")
        self.type(keys + "\r")
        return self.expect(answer)
