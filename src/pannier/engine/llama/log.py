"""Starting llama.cpp, and reading its log."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pannier import llama_build
from pannier.engine.llama.library import Pointer, ffi, lib, load_backends, opened_libraries
from pannier.errors import PannierError


@dataclass(slots=True)
class Captured:
    """What llama.cpp logged during one call."""

    pieces: list[tuple[int, bytes]] = field(default_factory=list)  # each with its level

    @property
    def text(self) -> str:
        return b"".join(piece for _, piece in self.pieces).decode(errors="replace")

    @property
    def complaints(self) -> str:
        """The last warnings and errors."""
        levels = lib.GGML_LOG_LEVEL_WARN, lib.GGML_LOG_LEVEL_ERROR
        return b"".join([piece for level, piece in self.pieces if level in levels][-50:]).decode(errors="replace")


class _Log:
    """Writes all but debug lines to standard error."""

    def __init__(self) -> None:
        self.captured: Captured | None = None
        self.callback = ffi.callback("ggml_log_callback", self._write)
        self._level = 0

    def _write(self, level: int, text: Pointer, _: Pointer) -> None:
        self._level, piece = self._level if level == lib.GGML_LOG_LEVEL_CONT else level, ffi.string(text)
        if self._level != lib.GGML_LOG_LEVEL_DEBUG:
            os.write(2, piece)
        if self.captured:
            self.captured.pieces.append((self._level, piece))


_log = _Log()


def preload() -> None:
    """Load the libraries ahead of need, touching no GPU. A failure is raised again by their first use."""
    with suppress(PannierError):
        opened_libraries()


@functools.cache
def start() -> None:
    """Set llama.cpp up, once."""
    load_backends()
    if "mtmd" in llama_build.libraries():
        lib.mtmd_helper_log_set(_log.callback, ffi.NULL)  # its debug lines quote the prompt
    lib.llama_backend_init()


@contextmanager
def capture() -> Iterator[Captured]:
    """Collect the log of a slow call. Outside of one, llama.cpp's log never passes through Python."""
    start()
    _log.captured = Captured()
    lib.llama_log_set(_log.callback, ffi.NULL)
    try:
        yield _log.captured
    finally:
        lib.llama_log_set(ffi.NULL, ffi.NULL)
        _log.captured = None
