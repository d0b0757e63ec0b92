"""Getting mapped weights into huge pages, on Linux.

With small pages, a CPU that streams a model loses up to a third of its speed to translating addresses.
"""

import ctypes
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

_MADV_COLLAPSE = 25
_PAGE_BYTES = 2 << 20
_AFTER_S = 1.0  # so that a first token does not wait for it
_MAPPING = re.compile(r"^(\w+)-(\w+) (?:\S+ ){3}(\d+) .*?^VmFlags:([^\n]*)", re.MULTILINE | re.DOTALL)


def gather_soon(paths: Iterable[str]) -> None:
    """In the background. The pages replace those of the system's file cache, where they serve later loads too."""
    if sys.platform == "linux":
        timer = threading.Timer(_AFTER_S, _gather, [{Path(path).stat().st_ino for path in paths}])
        timer.daemon = True
        timer.start()


def pages(mappings: str, inodes: set[int]) -> Iterator[int]:
    """The whole huge pages of these files in /proc/self/smaps, but for tables that are read only here and there."""
    for start, end, inode, flags in _MAPPING.findall(mappings):
        if int(inode) in inodes and "rr" not in flags.split():
            yield from range(
                int(start, 16) + -int(start, 16) % _PAGE_BYTES, int(end, 16) - _PAGE_BYTES + 1, _PAGE_BYTES
            )


def _gather(inodes: set[int]) -> None:
    """A system that cannot do it refuses, and the pages stay as they are."""
    advise = ctypes.CDLL(None).madvise
    for page in pages(Path("/proc/self/smaps").read_text(errors="replace"), inodes):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_PAGE_BYTES), _MADV_COLLAPSE)
