"""Setting llama.cpp up: its log, its devices, and the results that it gives only as C++ values."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p

import llama_cpp
from llama_cpp import mtmd_cpp

from pannier.engine.llama import ggml
from pannier.planner.plan import HOST, is_cuda, worker_of

_DEBUG, _INFO, _WARNING, _ERROR, _CONTINUED = range(1, 6)
_DEFAULT_LOG = ctypes.cast(0, llama_cpp.llama_log_callback)

_devices: dict[str, int] = {}


class _Log:
    """Writes all but debug lines to stderr, and keeps the complaints."""

    def __init__(self) -> None:
        self.complaints: list[str] = []
        self.callback = llama_cpp.llama_log_callback(self._write)
        self._level = _INFO

    def _write(self, level: int, text: bytes, _: object) -> None:
        self._level = self._level if level == _CONTINUED else level
        if self._level != _DEBUG:
            os.write(2, text)
        if self._level in (_WARNING, _ERROR):
            self.complaints.append(text.decode(errors="replace"))
            del self.complaints[:-50]


_log = _Log()


@functools.cache
def start() -> None:
    """Set the library up, once. This is when the GPU backends read the environment; importing touches no GPU."""
    llama_cpp.llama_log_set(_DEFAULT_LOG, c_void_p())
    mtmd_cpp.mtmd_helper_log_set(_log.callback, c_void_p())  # its debug lines quote the prompt
    llama_cpp.llama_backend_init()


@contextmanager
def complaints() -> Iterator[list[str]]:
    """Collect the warnings and errors of a slow call. Outside of one, the log never passes through Python."""
    start()
    _log.complaints = []
    llama_cpp.llama_log_set(_log.callback, c_void_p())
    try:
        yield _log.complaints
    finally:
        llama_cpp.llama_log_set(_DEFAULT_LOG, c_void_p())


def device(device_id: str) -> int | None:
    """ggml's device for one of the planner's ids, or None if this process cannot reach it."""
    if device_id not in _devices and (found := _find(device_id)):
        _devices[device_id] = found
    return _devices.get(device_id)


def substitute(device_id: str, stand_in: int) -> None:
    """From now on, let another device answer to this id."""
    _devices[device_id] = stand_in


def _find(device_id: str) -> int | None:
    if worker := worker_of(device_id):
        return ggml.worker_device(*worker)
    name = device_id
    if is_cuda(device_id):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        name = f"CUDA{visible.index(device_id)}" if device_id in visible else name
    found: int | None = ggml.device_by_name(name.encode())
    return found


def owner(buffer_type: int) -> str:
    """The id of the device whose memory a type of buffer takes. A card's pinned buffers take the host's."""
    holder = ggml.buffer_type_device(buffer_type)
    if not holder or (ggml.buffer_type_is_host(buffer_type) and buffer_type != ggml.device_buffer_type(holder)):
        return HOST
    return next((device_id for device_id, known in _devices.items() if known == holder), HOST)


class Map(ctypes.Structure):
    """A std::map with pointers for keys and sizes for values, as libc++ (macOS) or libstdc++ lays it out."""

    _words, _root, _children = (3, 1, (0, 1)) if sys.platform == "darwin" else (6, 2, (2, 3))
    _fields_ = [("words", c_size_t * _words)]

    def rows(self, width: int) -> list[list[int]]:
        """Each key, followed by the `width` sizes of its value. The nodes, some bytes each, are never freed."""
        rows, pending = [], [self.words[self._root]]
        while pending:
            if address := pending.pop():
                node = (c_size_t * (5 + width)).from_address(address)
                rows.append(node[4:])
                pending += [node[child] for child in self._children]
        return rows
