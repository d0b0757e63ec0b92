"""Image files to upright RGB pixels."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pannier.engine.ipc.work import Image
from pannier.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_FILE_PIXELS = 64_000_000
MAX_KEPT_PIXELS = 2048 * 2048  # 4,096 tokens of 32 x 32 pixels, the most that a plan gives an image
MAX_KEPT_SIDE = 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def kept_pixels(file: bytes, number: int) -> int:
    """How many `decode` will give, by the header alone."""
    with _opened(file, number) as picture:
        return math.prod(_kept_size(picture.width, picture.height, number))


def decode(file: bytes, number: int = 1) -> Image:
    """The first frame of the request's image with that number."""
    import PIL.ExifTags
    import PIL.ImageOps

    with _opened(file, number) as picture:
        size = _kept_size(picture.width, picture.height, number)
        picture.draft("RGB", size)  # a JPEG is decoded straight to a half, a quarter or an eighth
        turned = picture.getexif().get(PIL.ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        PIL.ImageOps.exif_transpose(picture, in_place=True)
        picture = _over_white(picture).resize(size[::-1] if turned else size, reducing_gap=2)
    rgb = picture.tobytes()
    digest = hashlib.sha256(b"%d," % picture.width)
    digest.update(rgb)
    return Image(digest.digest(), picture.width, picture.height, rgb)


@contextmanager
def _opened(file: bytes, number: int) -> Iterator[Picture]:
    import PIL.Image

    PIL.Image.MAX_IMAGE_PIXELS = None  # our own limit is lower, and gives the numbers
    try:
        yield PIL.Image.open(io.BytesIO(file), formats=_FORMATS)
    except InvalidRequestError:
        raise
    except Exception:  # Pillow's decoders raise many kinds on damaged files
        raise InvalidRequestError(f"image {number} is not a whole PNG, JPEG, WebP or GIF file") from None


def _kept_size(width: int, height: int, number: int) -> tuple[int, int]:
    if width * height > MAX_FILE_PIXELS:
        raise InvalidRequestError(
            f"image {number} has {width} x {height} pixels and the limit is {MAX_FILE_PIXELS} in all; scale it down"
        )
    scale = min(1, math.sqrt(MAX_KEPT_PIXELS / (width * height)), MAX_KEPT_SIDE / max(width, height))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _over_white(picture: Picture) -> Picture:
    import PIL.Image

    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = picture.point(lambda value: value / 257).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture.convert("RGBA")
    white = PIL.Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white
