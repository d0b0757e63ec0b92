"""Decodes the images and audio of requests, within a bound on the bytes that all of them hold together."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from cachetools import LRUCache

from pannier.chat import audio, images
from pannier.engine.ipc.work import Audio, Media
from pannier.errors import InvalidRequestError

MAX_FILES = 100
MAX_REQUEST_PIXELS = 100_000_000  # of all images, as they are kept
MAX_REQUEST_BYTES = 3 * MAX_REQUEST_PIXELS + 4 * audio.MAX_SAMPLES
PASSING_BYTES = 150_000_000  # held beyond the largest request
_REMEMBERED_BYTES = 48 << 20
_ENTRY_BYTES = 64 << 10  # so that tiny files cannot be remembered without number


def capability_for(file: bytes) -> str:
    return "audio" if audio.is_audio(file) else "vision"


def check_supported(model: str, capabilities: Collection[str], files: Sequence[bytes]) -> None:
    lacking = set(map(capability_for, files)) - set(capabilities)
    if "audio" in lacking:
        raise InvalidRequestError(f'"{model}" does not support audio; choose a model with the audio capability')
    if "vision" in lacking:
        hint = ", or send audio as WAV, MP3, FLAC or Ogg Vorbis" if "audio" in capabilities else ""
        raise InvalidRequestError(f'"{model}" does not support images; choose a model with vision{hint}')


@dataclass(eq=False, slots=True)
class _Share:
    size: int
    granted: asyncio.Event
    passed: bool = False  # it was granted before one that came earlier


class Budget:
    """First come, first served. A small request passes, out of the part that even the largest does not need."""

    def __init__(self) -> None:
        self._shares: list[_Share] = []

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Gives a function that lowers what is held to a given number of bytes."""

        def shrink(smaller: int) -> None:
            share.size = smaller
            self._grant()

        self._shares.append(share := _Share(size, asyncio.Event()))
        try:
            self._grant()
            await share.granted.wait()
            yield shrink
        finally:
            self._shares.remove(share)
            self._grant()

    def _grant(self) -> None:
        free = MAX_REQUEST_BYTES + PASSING_BYTES - sum(share.size for share in self._shares if share.granted.is_set())
        for_passing = PASSING_BYTES - sum(share.size for share in self._shares if share.passed)
        blocked = False
        for share in (share for share in self._shares if not share.granted.is_set()):
            if share.size <= (min(free, for_passing) if blocked else free):
                free, for_passing = free - share.size, for_passing - share.size * blocked
                share.passed = blocked
                share.granted.set()
            else:
                blocked = True


class Decoder:
    """Decodes off the event loop, and remembers the latest files: a chat sends each again with every turn."""

    def __init__(self) -> None:
        self._image_threads = ThreadPoolExecutor(2, "image")  # few, since each may hold a whole photo
        self._audio_threads = ThreadPoolExecutor(2, "audio")
        self._budget = Budget()
        self._remembered = LRUCache[bytes, Media](_REMEMBERED_BYTES, lambda each: max(len(each.data), _ENTRY_BYTES))

    @asynccontextmanager
    async def decoded(self, files: Sequence[bytes]) -> AsyncIterator[list[Media]]:
        """Waits until they fit the bound. Until audio is decoded, it counts as the most that is allowed."""
        if not files:
            yield []
            return
        if len(files) > MAX_FILES:
            raise InvalidRequestError(f"the request has {len(files)} images and audio clips; the limit is {MAX_FILES}")
        keys, pixels = await asyncio.get_running_loop().run_in_executor(self._image_threads, _measure, files)
        async with self._budget.hold(3 * pixels + 4 * audio.MAX_SAMPLES * any(map(audio.is_audio, files))) as shrink:
            found = await self._decode(keys, files)
            samples = sum(each.samples for each in found if isinstance(each, Audio))
            if samples > audio.MAX_SAMPLES:
                raise audio.too_long()
            shrink(3 * pixels + 4 * samples)
            yield found

    async def _decode(self, keys: list[bytes], files: Sequence[bytes]) -> list[Media]:
        loop = asyncio.get_running_loop()
        found = {key: self._remembered[key] for key in keys if key in self._remembered}
        numbers = {key: keys.index(key) + 1 for key in keys if key not in found}
        if clips := {number: files[number - 1] for number in numbers.values() if audio.is_audio(files[number - 1])}:
            decoded = await loop.run_in_executor(self._audio_threads, audio.decode, clips)
            found |= {keys[number - 1]: clip for number, clip in decoded.items()}
        for key, number in numbers.items():
            if key not in found:
                found[key] = await loop.run_in_executor(self._image_threads, images.decode, files[number - 1], number)
            with suppress(ValueError):  # it is larger than the whole cache
                self._remembered[key] = found[key]
        return [found[key] for key in keys]


def _measure(files: Sequence[bytes]) -> tuple[list[bytes], int]:
    """Each file's digest, and the pixels that the images will have. Only their headers are decoded."""
    pixels = 0
    for number, file in enumerate(files, 1):
        if not audio.is_audio(file) and (pixels := pixels + images.kept_pixels(file, number)) > MAX_REQUEST_PIXELS:
            raise InvalidRequestError(
                f"the first {number} images have {pixels} pixels and the limit is {MAX_REQUEST_PIXELS}; "
                "send fewer or smaller images"
            )
    return [hashlib.sha256(file).digest() for file in files], pixels
