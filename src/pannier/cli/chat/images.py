"""Images that a prompt names by their paths."""

import base64
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pannier.cli.display import human
from pannier.cli.display.terminal import note
from pannier.errors import PannierError

MAX_IMAGE_BYTES = 100_000_000
_MAX_PATH_CHARS = 1024
_END = re.compile(r"\.(?:jpe?g|png|webp|gif)\b", re.IGNORECASE)
_START = re.compile(r"(?<![\w./\\~])(?:(?:\.\.?|~|[A-Za-z]:)?[/\\])(?!/)")


@dataclass(frozen=True, slots=True)
class Mention:
    """Where a prompt names an image, quotes included. The file need not exist."""

    start: int
    end: int
    path: str
    exists: bool


def mentions(text: str) -> Iterator[Mention]:
    floor = 0
    for end in _END.finditer(text):
        floor = max(floor, end.end() - _MAX_PATH_CHARS)
        floor = max(floor, text.rfind("\n", floor, end.start()))
        starts = [start.start() for start in _START.finditer(text, floor, end.start())]
        found = [_mention(text, start, end.end()) for start in starts]
        if mention := next((each for each in found if each.exists), found[-1] if found else None):
            yield mention
            floor = mention.end


def _mention(text: str, start: int, end: int) -> Mention:
    written = text[start:end]
    # Dropping a file on a terminal gives its path in quotes, or with backslashes before its spaces.
    spellings = [os.path.expanduser(path) for path in (written, re.sub(r"\\(.)", r"\1", written))]  # noqa: PTH111
    path = next(filter(os.path.isfile, spellings), None)
    quoted = text[start - 1 : start] + text[end : end + 1] in ("''", '""')
    return Mention(start - quoted, end + quoted, path or written, path is not None)


def attach(text: str, sees_images: bool) -> tuple[str, list[str]]:
    """Return the prompt without the paths of its images, and the images in base64."""
    kept, images, position = [], [], 0
    for mention in mentions(text):
        if mention.exists and sees_images:
            images.append(_read(Path(mention.path)))
            note(f"Added image '{mention.path}'")
            kept.append(text[position : mention.start])
            position = mention.end
        elif mention.exists:
            note(f"The model cannot see images, so '{mention.path}' is sent as text.")
        elif sees_images:
            note(f"There is no file '{mention.path}', so it is sent as text.")
    return ("".join(kept) + text[position:]).strip() if images else text, images


def _read(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_IMAGE_BYTES:
        raise PannierError(f"'{path}' has {human.size(size)}, over the {human.size(MAX_IMAGE_BYTES)} limit; shrink it")
    return base64.b64encode(path.read_bytes()).decode()
