"""Unpacks tar and zip archives so that nothing can be written outside the target."""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from pannier.errors import PannierError

Parts = tuple[str, ...]
Place = Callable[[Parts], Parts]  # from a member's path to its path in the target, or to () to leave it out

_ENGINE_FILE = re.compile(r".*\.(so(\.\d+)*|dylib|dll|metallib)|LICENSE.*")


class ArchiveError(PannierError):
    """An archive is damaged, or has a member that is unsafe."""


def engine_files(parts: Parts) -> Parts:
    """An engine's libraries and licences lie at the top of its archive or in one folder. Its programs are unused."""
    return parts[-1:] if len(parts) <= 2 and _ENGINE_FILE.fullmatch(parts[-1]) else ()


def unpack(archive: Path, target: Path, place: Place) -> None:
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        (_unpack_zip if is_zip else _unpack_tar)(archive, target, place)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, FileExistsError) as error:
        raise ArchiveError(f"the archive is damaged: {error}") from None


def _unpack_zip(archive: Path, target: Path, place: Place) -> None:
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            if not member.is_dir() and (path := _destination(member.filename, target, place)):
                _write(members.open(member), path)


def _unpack_tar(archive: Path, target: Path, place: Place) -> None:
    with tarfile.open(archive) as members:
        for member in members:
            if member.isdir() or not (path := _destination(member.name, target, place)):
                continue
            if member.isfile() and (content := members.extractfile(member)):
                _write(content, path)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
            elif member.issym() and _parts(member.linkname) == (member.linkname,):  # a library's versioned name
                path.symlink_to(member.linkname)
            else:
                raise ArchiveError(f"the archive's {member.name!r} is neither a file nor a link to one beside it")


def _destination(name: str, target: Path, place: Place) -> Path | None:
    if not (parts := _parts(name)) or not (parts := place(parts)):
        return None
    path = target.joinpath(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _parts(name: str) -> Parts:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts or "\\" in name or ":" in name:
        raise ArchiveError(f"the archive names {name!r}, which is outside its folder")
    return parts


def _write(content: IO[bytes], path: Path) -> None:
    with content, path.open("xb") as file:  # never through a link that an earlier member made
        shutil.copyfileobj(content, file)
