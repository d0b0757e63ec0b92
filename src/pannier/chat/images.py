"""Image files to upright RGB pixels, and the placeholders that stand for them in a prompt's text."""

import asyncio
import hashlib
import io
import math
import re
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from pannier.engine.ipc.work import Image
from pannier.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGES = 100
MAX_FILE_PIXELS = 64_000_000
MAX_KEPT_PIXELS = 3_000_000  # about what the hungriest projectors take
MAX_KEPT_SIDE = 8192
MAX_REQUEST_PIXELS = 100_000_000  # of all images, as they are kept
_REMEMBERED_BYTES = 48 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

# The secret keeps a user's own text from passing for a placeholder.
PLACEHOLDER_START = f"[img-{secrets.token_hex(8)}-"
PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_START) + r"(\d+)\]")


def placeholder(number: int) -> str:
    return f"{PLACEHOLDER_START}{number}]"


class Decoder:
    """Decodes off the event loop, and remembers the latest images: a chat sends each again with every turn."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "image")  # few, since each may hold a whole photo
        self._lock = threading.Lock()
        self._remembered: dict[bytes, Image] = {}  # least recently used first

    async def decode(self, files: Sequence[bytes]) -> list[Image]:
        if len(files) > MAX_IMAGES:
            raise InvalidRequestError(f"the request has {len(files)} images; the limit is {MAX_IMAGES}")
        images, pixels = [], 0
        for number, file in enumerate(files, 1):
            image = await asyncio.get_running_loop().run_in_executor(self._threads, self._decode_once, file, number)
            images.append(image)
            if (pixels := pixels + image.width * image.height) > MAX_REQUEST_PIXELS:
                raise InvalidRequestError(
                    f"the first {number} images have {pixels} pixels and the limit is {MAX_REQUEST_PIXELS}; "
                    "send fewer or smaller images"
                )
        return images

    def _decode_once(self, file: bytes, number: int) -> Image:
        key = hashlib.sha256(file).digest()
        image = self._remembered.get(key) or decode(file, number)
        with self._lock:
            self._remembered.pop(key, None)
            self._remembered[key] = image
            while len(self._remembered) > MAX_IMAGES or self._remembered_bytes() > _REMEMBERED_BYTES:
                del self._remembered[next(iter(self._remembered))]
        return image

    def _remembered_bytes(self) -> int:
        return sum(len(image.rgb) for image in self._remembered.values())


def decode(file: bytes, number: int = 1) -> Image:
    """The first frame of the request's image with that number."""
    import PIL.ExifTags
    import PIL.Image
    import PIL.ImageOps

    PIL.Image.MAX_IMAGE_PIXELS = None  # our own limit is lower, and gives the numbers
    try:
        picture: Picture = PIL.Image.open(io.BytesIO(file), formats=_FORMATS)
        size = _kept_size(picture.width, picture.height, number)
        picture.draft("RGB", size)  # a JPEG is decoded straight to a half, a quarter or an eighth
        turned = picture.getexif().get(PIL.ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        PIL.ImageOps.exif_transpose(picture, in_place=True)
        picture = _over_white(picture).resize(size[::-1] if turned else size, reducing_gap=2)
    except InvalidRequestError:
        raise
    except Exception:  # Pillow's decoders raise many kinds on damaged files
        raise InvalidRequestError(f"image {number} is not a whole PNG, JPEG, WebP or GIF file") from None
    rgb = picture.tobytes()
    digest = hashlib.sha256(b"%d," % picture.width)
    digest.update(rgb)
    return Image(digest.digest(), picture.width, picture.height, rgb)


def _kept_size(width: int, height: int, number: int) -> tuple[int, int]:
    if width * height > MAX_FILE_PIXELS:
        raise InvalidRequestError(
            f"image {number} has {width} x {height} pixels and the limit is {MAX_FILE_PIXELS} in all; scale it down"
        )
    scale = min(1, math.sqrt(MAX_KEPT_PIXELS / (width * height)), MAX_KEPT_SIDE / max(width, height))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _over_white(picture: "Picture") -> "Picture":
    import PIL.Image

    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = picture.point(lambda value: value / 257).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture.convert("RGBA")
    white = PIL.Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white
