"""Anonymous files on Linux. `os` lacks the call in a Python that was built against an old C library."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memfd_create(name: str) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
