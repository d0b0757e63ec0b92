"""Memory that one process fills and another keeps, with no pipe and no file on any disk."""

import mmap
import os
import secrets
import sys
from contextlib import suppress
from multiprocessing import shared_memory
from pathlib import Path
from typing import Protocol

from pannier.engine.ipc.protocol import Address, FileRange
from pannier.memfd import memfd_create

_PIECE_BYTES = 4 << 20


class Segment(Protocol):
    """It lives until the last process has closed it."""

    address: Address

    def view(self) -> memoryview:
        """Drop the view, and its slices, before closing."""
        ...

    def writable(self) -> memoryview:
        """For the maker to fill, and then to publish."""
        ...

    def publish(self) -> None:
        """Let other processes see what was written. This is the slow part, and any thread may do it."""
        ...

    def close(self) -> None: ...


def create(size: int) -> Segment:
    name = f"pannier-{secrets.token_hex(10)}"  # macOS allows 30 characters
    if sys.platform == "linux":
        descriptor = memfd_create(name)
        os.ftruncate(descriptor, size)
        return _Unnamed(descriptor, name, size)
    return Named(Address(name, size), create=True)


def attach(address: Address, *, as_owner: bool = False) -> Segment:
    """Raises OSError if the segment is gone."""
    if sys.platform == "linux":
        # The holder may have reused the descriptor's number, so look at what it is before really opening it.
        handle = os.open(address.descriptor, os.O_PATH)
        try:
            path = Path(f"/proc/self/fd/{handle}")
            if not str(path.readlink()).startswith(f"/memfd:{address.name} "):
                raise FileNotFoundError(address.name)
            return _Unnamed(os.open(path, os.O_RDONLY), address.name, address.size)
        finally:
            os.close(handle)
    return Named(address, owned=as_owner)


class MappedFile:
    """A file's range, read like a segment."""

    def __init__(self, place: FileRange) -> None:
        with Path(place.path).open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offset = place.offset

    def view(self) -> memoryview:
        return memoryview(self._mapping)[self._offset :]

    def close(self) -> None:
        self._mapping.close()


if sys.platform == "linux":

    class _Unnamed:
        """A memfd. Unlike a file in /dev/shm, it has no quota in a container and cannot outlive its holders."""

        def __init__(self, descriptor: int, name: str, size: int) -> None:
            self._descriptor = descriptor
            self.address = Address(name, size, f"/proc/{os.getpid()}/fd/{descriptor}")

        def view(self) -> memoryview:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # one call instead of a fault for each page
            return memoryview(mmap.mmap(self._descriptor, self.address.size, flags, mmap.PROT_READ))

        def writable(self) -> memoryview:
            """Private memory, which comes in huge pages and so is several times quicker to fill."""
            self._private = mmap.mmap(-1, self.address.size, mmap.MAP_PRIVATE)
            with suppress(OSError):
                self._private.madvise(mmap.MADV_HUGEPAGE)
            return memoryview(self._private)

        def publish(self) -> None:
            """Each piece is given back once it is moved, so the two copies never add up."""
            with open(self._descriptor, "wb", closefd=False) as file:
                for start in range(0, self.address.size, _PIECE_BYTES):
                    file.write(memoryview(self._private)[start : start + _PIECE_BYTES])
                    self._private.madvise(mmap.MADV_DONTNEED, start, _PIECE_BYTES)
            del self._private

        def close(self) -> None:
            os.close(self._descriptor)


class Named:
    """The standard library's shared memory, for the other systems. On POSIX the owner alone removes its name."""

    def __init__(self, address: Address, *, create: bool = False, owned: bool = False) -> None:
        self.address = address
        self._owned = owned
        self._memory = shared_memory.SharedMemory(address.name, create, address.size, track=owned)

    def view(self) -> memoryview:
        assert self._memory.buf is not None
        return self._memory.buf[: self.address.size]

    def writable(self) -> memoryview:
        return self.view()

    def publish(self) -> None:
        pass

    def close(self) -> None:
        if self._owned:
            self._memory.unlink()
        self._memory.close()
