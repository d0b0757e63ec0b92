import asyncio
import io

import PIL.Image
import pytest

from pannier.chat import images, media
from pannier.errors import InvalidRequestError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def decoded(files, decoder=None):
    async def main():
        async with (decoder or media.Decoder()).decoded(files) as found:
            return found

    return asyncio.run(main())


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def pixel(image, x=0, y=0):
    return PIL.Image.frombytes("RGB", (image.width, image.height), image.data).getpixel((x, y))


@pytest.mark.parametrize(
    ("format", "mode", "colour", "options", "expected"),
    [
        ("PNG", "RGB", RED, {}, RED),
        ("JPEG", "RGB", RED, {}, RED),
        ("JPEG", "CMYK", (0, 255, 255, 0), {}, RED),
        ("WEBP", "RGB", RED, {}, RED),
        ("GIF", "RGB", RED, {}, RED),
        ("PNG", "L", 100, {}, (100, 100, 100)),
        ("PNG", "1", 1, {}, WHITE),
        ("PNG", "I;16", 25700, {}, (100, 100, 100)),
        ("PNG", "I;16", 25700, {"transparency": 7}, (100, 100, 100)),
        ("PNG", "RGBA", (0, 0, 0, 0), {}, WHITE),
        ("WEBP", "RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("PNG", "LA", (0, 0), {}, WHITE),
        ("GIF", "P", 0, {"transparency": 0}, WHITE),
    ],
)
def test_every_kind_of_file_becomes_rgb_over_white(format, mode, colour, options, expected):
    image = images.decode(file_of(PIL.Image.new(mode, (8, 6), colour), format, **options))

    assert (image.width, image.height) == (8, 6)
    assert pixel(image) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(("size", "kept"), [((40, 30), (30, 40)), ((4000, 3000), (1773, 2364))])
def test_photo_is_turned_upright_and_scaled_to_the_bound(size, kept):
    photo, exif = PIL.Image.new("RGB", size, BLUE), PIL.Image.Exif()
    photo.paste(RED, (0, 0, size[0] // 2, size[1]))
    exif[0x0112] = 6  # the left edge is the top

    image = images.decode(file_of(photo, "JPEG", exif=exif))

    assert (image.width, image.height) == kept
    assert pixel(image, kept[0] - 1, 0) == pytest.approx(RED, abs=4)
    assert pixel(image, 0, kept[1] - 1) == pytest.approx(BLUE, abs=4)


def test_digest_follows_the_pixels_not_the_file():
    def digest(size, format):
        return images.decode(file_of(PIL.Image.new("RGB", size, RED), format)).digest

    assert digest((2, 3), "PNG") == digest((2, 3), "GIF") != digest((3, 2), "PNG")


NOISE = PIL.Image.effect_noise((64, 64), 50)


@pytest.mark.parametrize(
    "file", [b"", b"%PDF-1.7", file_of(NOISE)[:2000], file_of(NOISE, "TIFF")], ids=["empty", "text", "cut", "tiff"]
)
def test_what_is_no_whole_image_is_refused_by_its_number(file):
    with pytest.raises(InvalidRequestError, match="image 2 is not"):
        decoded([file_of(NOISE), file])


def test_too_many_pixels_are_refused_from_the_header_alone():
    with pytest.raises(InvalidRequestError, match="9000 x 9000"):
        images.decode(file_of(PIL.Image.new("1", (9000, 9000)))[:200])


@pytest.mark.parametrize(
    ("size", "count", "message"), [((1, 1), 101, "101 images"), ((2000, 1500), 40, "first 34 images")]
)
def test_a_request_has_limits_of_its_own(size, count, message):
    with pytest.raises(InvalidRequestError, match=message):
        decoded([file_of(PIL.Image.new("L", size))] * count)


def test_repeated_image_is_not_decoded_again():
    decoder = media.Decoder()

    assert decoded([file_of(NOISE)], decoder)[0] is decoded([file_of(NOISE)], decoder)[0]


def test_requests_wait_for_room_for_their_media_and_small_ones_pass_without_starving_a_large_one():
    async def main():
        budget, holding = media.Budget(), set()

        async def hold(name, millions):
            async with budget.hold(millions * 10**6):
                holding.add(name)
                await asyncio.Event().wait()

        sizes = {"first": 180, "large": 415, "small": 120, "late": 120}
        tasks = {name: asyncio.create_task(hold(name, size)) for name, size in sizes.items()}
        await asyncio.sleep(0)
        before = set(holding)
        tasks["first"].cancel()
        await asyncio.wait([tasks["first"]])
        return before, holding - before

    assert asyncio.run(main()) == ({"first", "small"}, {"large"})
