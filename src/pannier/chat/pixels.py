"""Decodes the images of requests, within a bound on the pixels that all of them hold together."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

from cachetools import LRUCache

from pannier.chat import images
from pannier.engine.ipc.work import Image
from pannier.errors import InvalidRequestError

MAX_IMAGES = 100
MAX_REQUEST_PIXELS = 100_000_000  # of all images, as they are kept
MAX_TOTAL_PIXELS = 150_000_000
_REMEMBERED_BYTES = 48 << 20
_ENTRY_BYTES = 64 << 10  # so that tiny images cannot be remembered without number


@dataclass(eq=False, slots=True)
class _Share:
    pixels: int
    granted: asyncio.Event
    passed: bool = False  # it was granted before one that came earlier


class PixelBudget:
    """First come, first served. A small request passes, out of the part that even the largest does not need."""

    def __init__(self) -> None:
        self._shares: list[_Share] = []

    @asynccontextmanager
    async def hold(self, pixels: int) -> AsyncIterator[None]:
        self._shares.append(share := _Share(pixels, asyncio.Event()))
        try:
            self._grant()
            await share.granted.wait()
            yield
        finally:
            self._shares.remove(share)
            self._grant()

    def _grant(self) -> None:
        free = MAX_TOTAL_PIXELS - sum(share.pixels for share in self._shares if share.granted.is_set())
        for_passing = MAX_TOTAL_PIXELS - MAX_REQUEST_PIXELS - sum(each.pixels for each in self._shares if each.passed)
        blocked = False
        for share in (share for share in self._shares if not share.granted.is_set()):
            if share.pixels <= (min(free, for_passing) if blocked else free):
                free, for_passing = free - share.pixels, for_passing - share.pixels * blocked
                share.passed = blocked
                share.granted.set()
            else:
                blocked = True


class Decoder:
    """Decodes off the event loop, and remembers the latest images: a chat sends each again with every turn."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "image")  # few, since each may hold a whole photo
        self._budget = PixelBudget()
        self._remembered = LRUCache[bytes, Image](_REMEMBERED_BYTES, lambda image: max(len(image.rgb), _ENTRY_BYTES))

    @asynccontextmanager
    async def decoded(self, files: Sequence[bytes]) -> AsyncIterator[list[Image]]:
        """Waits until the pixels fit the bound."""
        if not files:
            yield []
            return
        if len(files) > MAX_IMAGES:
            raise InvalidRequestError(f"the request has {len(files)} images; the limit is {MAX_IMAGES}")
        loop = asyncio.get_running_loop()
        keys, pixels = await loop.run_in_executor(self._threads, _measure, files)
        async with self._budget.hold(pixels):
            found: dict[bytes, Image] = {}
            for number, (key, file) in enumerate(zip(keys, files, strict=True), 1):
                image = found.get(key) or self._remembered.get(key)
                image = image or await loop.run_in_executor(self._threads, images.decode, file, number)
                found[key] = self._remembered[key] = image
            yield [found[key] for key in keys]


def _measure(files: Sequence[bytes]) -> tuple[list[bytes], int]:
    """Each file's digest, and the pixels that all will have. Only their headers are decoded."""
    pixels = 0
    for number, file in enumerate(files, 1):
        if (pixels := pixels + images.kept_pixels(file, number)) > MAX_REQUEST_PIXELS:
            raise InvalidRequestError(
                f"the first {number} images have {pixels} pixels and the limit is {MAX_REQUEST_PIXELS}; "
                "send fewer or smaller images"
            )
    return [hashlib.sha256(file).digest() for file in files], pixels
