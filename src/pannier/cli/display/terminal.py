"""Writing to a terminal. Text from a model or a server never gets to control it."""

import io
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import TextIO

# Controls, and the marks that reorder what is shown.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"
_UNSAFE_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(f"[\t\n\u2028\u2029{_UNSAFE}]")


def prepare_streams() -> None:
    """Let any text be written, a line at a time."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if sys.platform == "win32":
                stream.reconfigure(encoding="utf-8")  # a pipe would get the legacy code page
                _enable_escapes(stream)
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


if sys.platform == "win32":

    def _enable_escapes(stream: TextIO) -> None:
        """The classic console prints escape sequences as text unless it is asked to obey them."""
        import ctypes
        import msvcrt

        kernel, handle = ctypes.windll.kernel32, ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        mode = ctypes.c_ulong()
        if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
            kernel.SetConsoleMode(handle, mode.value | 0x4)  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def printable(text: str) -> str:
    """Return the text as one line, with its control characters spelled out."""
    return _UNSAFE_IN_LINE.sub(_spelled_out, text)


def printable_text(text: str) -> str:
    """Like `printable`, but lines and tabs stay."""
    return _UNSAFE_IN_TEXT.sub(_spelled_out, text.replace("\r", ""))


def _spelled_out(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def width(text: str) -> int:
    """Return the columns that the text takes."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )


def table(rows: Sequence[Sequence[str]], indent: int = 0) -> str:
    """Lay rows of equal length out in left-aligned columns, four spaces apart."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    lines = (
        "    ".join(cell + " " * (room - width(cell)) for cell, room in zip(row, widths, strict=True)) for row in cells
    )
    return "\n".join(" " * indent + line.rstrip() for line in lines)


def write(text: str) -> None:
    """Print a model's text: exactly into a pipe, made harmless on a terminal."""
    print(printable_text(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    """Tell the user something that is not part of the result."""
    print(printable_text(text), file=sys.stderr, flush=True)


def takes_escapes(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
