"""Images and audio that a prompt names by their paths."""

import base64
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.request import url2pathname

from pannier.cli.display import human
from pannier.cli.display.terminal import note
from pannier.errors import PannierError

MAX_FILE_BYTES = 100_000_000
_MAX_PATH_CHARS = 1024
_CAPABILITY = dict.fromkeys(("png", "jpg", "jpeg", "webp", "gif"), "vision")
_CAPABILITY |= dict.fromkeys(("wav", "mp3", "flac", "ogg"), "audio")
_UNREAD = ("bmp", "tif", "tiff", "heic", "avif", "m4a", "aac", "opus", "webm")
_INABILITY = {"vision": "see images", "audio": "hear audio"}
# In ASCII only, since some languages put no space between a word and a file's name.
_END = re.compile(rf"\.({'|'.join([*_CAPABILITY, *_UNREAD])})(?!\.?\w)", re.IGNORECASE | re.ASCII)
_START = re.compile(r"(?<![\w./\\~-])\S", re.ASCII)
_LAST_WORD = re.compile(r"""[^\s'"`(\[<]*\Z""")


@dataclass(frozen=True, slots=True)
class Mention:
    """Where a prompt names a file, quotes included. The file need not exist."""

    start: int
    end: int
    path: str
    exists: bool
    capability: str | None  # that a model needs for it; None for a format that is not read


def mentions(text: str) -> Iterator[Mention]:
    """Of the paths that end at one extension, the longest that exists, or else the last word."""
    floor = 0
    for end in _END.finditer(text):
        floor = max(floor, end.end() - _MAX_PATH_CHARS)
        floor = max(floor, text.rfind("\n", floor, end.start()))
        word = next(_LAST_WORD.finditer(text, floor, end.start()))
        if "://" not in word[0].removeprefix("file://"):
            found = (_mention(text, start.start(), end) for start in _START.finditer(text, floor, end.start()))
            if mention := next((each for each in found if each.exists), None):
                yield mention
            elif word[0].rstrip("*"):
                yield _mention(text, word.start(), end)
        floor = end.end()


def _mention(text: str, start: int, extension: re.Match[str]) -> Mention:
    end = extension.end()
    written = text[start:end]
    # Dropping a file on a terminal gives its path in quotes, with backslashes before its spaces, or as a URL.
    spellings = [os.path.expanduser(path) for path in (written, re.sub(r"\\(.)", r"\1", written))]  # noqa: PTH111
    if written.startswith("file:///"):
        spellings.append(url2pathname(written.removeprefix("file://")))
    path = next(filter(os.path.isfile, spellings), None)
    quoted = text[start - 1 : start] + text[end : end + 1] in ("''", '""', "``")
    capability = _CAPABILITY.get(extension[1].lower())
    return Mention(start - quoted, end + quoted, path or written, path is not None, capability)


def attach(text: str, can: Callable[[str], bool]) -> tuple[str, list[str]]:
    """Return the prompt without the paths of the files that the model can take, and those files in base64."""
    kept, files, position = [], [], 0
    for mention in mentions(text):
        if not mention.capability:
            if mention.exists:
                note(f"The format of '{mention.path}' is not read, so it is sent as text. Convert it to PNG or WAV.")
        elif not can(mention.capability):
            if mention.exists:
                note(f"The model cannot {_INABILITY[mention.capability]}, so '{mention.path}' is sent as text.")
        elif mention.exists:
            files.append(_read(Path(mention.path)))
            note(f"Added {'audio' if mention.capability == 'audio' else 'image'} '{mention.path}'")
            kept.append(text[position : mention.start])
            position = mention.end
        else:
            note(f"There is no file '{mention.path}', so it is sent as text.")
    return ("".join(kept) + text[position:]).strip() if files else text, files


def _read(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise PannierError(f"'{path}' has {human.size(size)}, over the {human.size(MAX_FILE_BYTES)} limit; shrink it")
    return base64.b64encode(path.read_bytes()).decode()
