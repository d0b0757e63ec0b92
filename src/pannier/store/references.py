"""Which blobs are needed, by any program that shares the store. Whatever is not understood may need any of them."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE, parse_manifest
from pannier.store.trees import NEW, OLD

_KNOWN = {OLD, NEW, "blobs", "metadata", "pannier.lock"}
_NAME_DEPTH = 4
# What desktops, file systems and network drives leave in folders.
_LITTER = re.compile(
    r"\..*|thumbs\.db|desktop\.ini|lost\+found|@eadir|#recycle|\$recycle\.bin|system volume information", re.IGNORECASE
)
_USERS_FILE = re.compile(r"modelfile.*|.*\.(gguf|safetensors|modelfile|md|txt|log)", re.IGNORECASE)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


class _Part(msgspec.Struct, rename="camel"):
    """What manifests, lists of them, and their entries have in common."""

    schema_version: int = 2
    media_type: str = ""
    digest: str = ""
    config: _Part | None = None
    layers: list[_Part] | None = None
    manifests: list[_Part] | None = None


@dataclass(slots=True)
class References:
    needed: set[str] = field(default_factory=set)  # the digits of digests
    named_manifests: set[str] = field(default_factory=set)  # those that more than their own shadow name leads to
    has_tree: bool = False
    doubts: list[str] = field(default_factory=list)  # why other blobs may be needed too


def survey(root: Path, cache_dir: Path) -> References:
    """Read every manifest in the store."""
    found = References()
    for entry in _listed(root, root, found):
        if entry.name in (OLD, NEW):
            found.has_tree = True
            for path in _manifest_files(entry, _NAME_DEPTH, root, found):
                try:
                    needed = blobs_of(path, root / "blobs")
                except OSError as error:
                    found.doubts.append(f"the manifest {_shown(path, root)} cannot be read ({error.strerror})")
                except ValueError:
                    found.doubts.append(f"the manifest {_shown(path, root)} is damaged or of an unknown kind")
                else:
                    found.needed |= needed
                    found.named_manifests |= needed - {path.name}
        elif entry.name not in _KNOWN and not _USERS_FILE.fullmatch(entry.name) and not cache_dir.is_relative_to(entry):
            found.doubts.append(f"Pannier does not know what {_shown(entry, root)} is")
    return found


def blobs_of(entry: Path, blobs_folder: Path) -> set[str]:
    """The digits of every blob that a name's file leads to. Raises OSError, or ValueError if it is not understood."""
    try:
        data = entry.read_bytes()
    except FileNotFoundError:
        if entry.is_symlink() and entry.resolve().parent == blobs_folder.resolve():
            return set()  # an older Ollama removed the manifest's blob, and with it the model
        raise
    needed, pending = {hashlib.sha256(data).hexdigest()}, [data]
    read: set[str] = set()
    while pending:
        data = pending.pop()
        for digits in _manifests_in(data) - read:
            read.add(digits)
            with suppress(FileNotFoundError):  # a pull brings only one child of a list
                pending.append((blobs_folder / f"sha256-{digits}").read_bytes())
        needed |= _digits(data.decode(errors="replace"))  # also under keys that a later Ollama may add
    return needed | _digits(str(entry.readlink()) if entry.is_symlink() else "")


def _manifests_in(data: bytes) -> set[str]:
    """The manifests that a manifest or a list of them names as blobs."""
    document = msgspec.json.decode(data.decode(errors="replace"), type=_Part)  # its errors are ValueErrors
    is_known = document.schema_version == 2 and document.media_type in ("", MANIFEST_TYPE, LIST_TYPE)
    if not is_known or not (document.config or document.manifests):
        raise ValueError("neither a manifest nor a list of manifests")
    if document.config:
        parse_manifest(data)
    anchored = [layer for layer in document.layers or () if layer.media_type in (MANIFEST_TYPE, LIST_TYPE)]
    return _digits(" ".join(part.digest for part in (*anchored, *(document.manifests or ()))))


def _digits(text: str) -> set[str]:
    return {digits.lower() for digits in _DIGEST.findall(text)}


def _manifest_files(path: Path, depth: int, root: Path, found: References) -> Iterator[Path]:
    if not depth:
        yield path
        return
    for entry in _listed(path, root, found):
        yield from _manifest_files(entry, depth - 1, root, found)


def _listed(folder: Path, root: Path, found: References) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not _LITTER.fullmatch(name)]  # noqa: PTH208
    except NotADirectoryError:
        found.doubts.append(f"Pannier does not know what {_shown(folder, root)} is")
    except OSError as error:
        found.doubts.append(f"the folder {_shown(folder, root)} cannot be read ({error.strerror})")
    return []


def _shown(path: Path, root: Path) -> str:
    return ascii(path.relative_to(root).as_posix())
