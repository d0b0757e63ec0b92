"""Asking a worker for its memory in ggml's RPC protocol. Unlike ggml's own client, this one has a deadline."""

import socket
import struct
import time
from typing import Any

from pannier.planner.plan import Device, worker_id

DEADLINE_S = 3.0
PROTOCOL = (10, 0)  # of the pinned llama.cpp
_HELLO, _DEVICE_COUNT, _DEVICE_MEMORY = 14, 15, 11
_CAPABILITY_BYTES = 24
_MOST_DEVICES = 16


class _ForeignError(Exception):
    pass


def probe(address: str, deadline_s: float = DEADLINE_S) -> list[Device]:
    """A worker's devices. One that cannot be asked is a single device with no room."""
    host, _, port = address.rpartition(":")
    try:
        if ":" in host:
            raise _ForeignError("llama.cpp's RPC does not work over IPv6")
        with socket.socket(socket.AF_INET) as connection:
            connection.settimeout(deadline_s)
            end = time.monotonic() + deadline_s
            connection.connect((host, int(port)))
            sizes = _memory(connection, end)
    except TimeoutError:
        return [unusable(address, f"it did not answer in {deadline_s:g} s; it may be serving another client")]
    except OSError as error:
        return [unusable(address, f"it cannot be reached ({error.strerror or error})")]
    except _ForeignError as error:
        return [unusable(address, str(error))]
    ids = (worker_id(address, index) for index in range(len(sizes)))
    return [Device(name, name, free, total, "worker") for name, (free, total) in zip(ids, sizes, strict=True)]


def unusable(address: str, problem: str) -> Device:
    return Device(address, address, 0, 0, "worker", problem=problem)


def _memory(connection: socket.socket, end: float) -> list[tuple[int, int]]:
    def call(command: int, request: bytes, layout: str) -> tuple[Any, ...]:
        connection.sendall(struct.pack("<BQ", command, len(request)) + request)
        size = struct.calcsize(layout)
        if _receive(connection, 8, end) != struct.pack("<Q", size):
            raise _ForeignError("what answers there is not a worker of this version")
        return struct.unpack(layout, _receive(connection, size, end))

    major, minor = call(_HELLO, bytes(_CAPABILITY_BYTES), f"<BB2x{_CAPABILITY_BYTES}x")
    if major != PROTOCOL[0] or minor > PROTOCOL[1]:
        raise _ForeignError(
            f"it speaks RPC {major}.{minor}, not {PROTOCOL[0]}.{PROTOCOL[1]}; run the same Pannier there"
        )
    (count,) = call(_DEVICE_COUNT, b"", "<I")
    if not 0 < count <= _MOST_DEVICES:
        raise _ForeignError(f"it offers {count} devices")
    return [call(_DEVICE_MEMORY, struct.pack("<I", index), "<QQ") for index in range(count)]


def _receive(connection: socket.socket, size: int, end: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(max(0.001, end - time.monotonic()))
        if not (chunk := connection.recv(size - len(data))):
            raise _ForeignError("it closed the connection")
        data += chunk
    return data
