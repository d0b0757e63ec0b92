"""Ties a child process to its parent: it ends when the parent does, however that ends, and not on Ctrl+C."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

# Arguments for `Popen` or asyncio. Ctrl+C then reaches only the parent, which decides when the child ends.
OWN_GROUP: dict[str, Any]
if sys.platform == "win32":
    OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OWN_GROUP = {"start_new_session": True}


def own_python(environment: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The interpreter and the environment for a child that will be watched or killed.

    In a virtual environment on Windows, `sys.executable` is a launcher that only waits for the real interpreter.
    """
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        return getattr(sys, "_base_executable", sys.executable), {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, dict(environment)


def take_input() -> int:
    """Move the pipe from the parent to a new descriptor, and leave standard input empty. Call it before a thread reads.

    On Windows, whoever looks at a pipe waits behind a pending read of it. Libraries look at standard input as they
    load, and so does a child that inherits it, so both would hang.
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123 (a device, not a path)
        os.dup2(nothing.fileno(), 0)
    return pipe


def exit_when_input_closes() -> None:
    """From now on, end this process at once when its standard input, a pipe from the parent, is closed."""
    pipe = take_input()

    def watch() -> None:
        while os.read(pipe, 4096):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
