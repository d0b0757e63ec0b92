"""Where names lie. Every Ollama reads `manifests/`; since 0.40 it looks in `manifests-v2/` first."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pannier.store import disk
from pannier.store.names import DEFAULT_HOST, Name, is_valid_part

OLD, NEW = "manifests", "manifests-v2"
_NEW_DEFAULT_HOST = "ollama.com"
_STAGED = ".staged"  # too shallow to be taken for a manifest
_WINDOWS = os.name == "nt"


class Entry(NamedTuple):
    """A file that gives a manifest its name."""

    path: str
    stamp: tuple[int, ...]  # changes when the file does
    modified: float


def entry_at(path: str) -> Entry | None:
    """None if there is no file, or only a link that leads nowhere."""
    own = disk.stat(path, follow_links=False)
    file = disk.stat(path) if own and stat.S_ISLNK(own.st_mode) else own
    if not (own and file and stat.S_ISREG(file.st_mode)):
        return None
    return Entry(path, (own.st_mtime_ns, file.st_mtime_ns, file.st_size, file.st_ino), own.st_mtime)


class Trees:
    """Paths are strings here: every request looks a name up, and pathlib would take most of that time."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._old, self._new = str(root / OLD), str(root / NEW)

    def places(self, name: Name) -> list[str]:
        """The files that this very spelling may have, in the order of lookup."""
        hosts = [name.host, DEFAULT_HOST, _NEW_DEFAULT_HOST] if _is_default(name.host) else [name.host]
        return [self._new_path(name), *(_join(self._old, host, *name[1:]) for host in dict.fromkeys(hosts))]

    def walk(self, wanted: Name | None = None) -> dict[Name, list[str]]:
        """Every name, or every spelling of `wanted`, with its files in the order of lookup."""
        found: dict[Name, list[str]] = {}
        target = [part.lower() for part in _canonical(wanted)] if wanted else None
        for tree in (self._new, self._old):
            level: list[tuple[str, tuple[str, ...]]] = [(tree, ())]
            for depth in range(len(Name._fields)):
                level = [
                    (_join(folder, entry), (*parts, part))
                    for folder, parts in level
                    for entry in sorted(_listed(folder), reverse=True)  # the default host before its other spelling
                    if (part := entry if depth else _host_in(entry))
                    and (not target or part.lower() == target[depth])
                    and is_valid_part(depth, part)
                ]
            for path, parts in level:
                found.setdefault(Name(*parts), []).append(path)
        return found

    def spellings(self, name: Name) -> list[tuple[Name, list[str]]]:
        """The names in the store that differ from this one in case at most, the nearest first."""
        asked = _canonical(name)
        return sorted(
            self.walk(name).items(), key=lambda each: ([a != b for a, b in zip(each[0], asked, strict=True)], each[0])
        )

    def respelled(self, name: Name) -> Name:
        """Ollama looks for each part of a name as any other model spells it, so a new name must follow suit."""
        known = {(role, part.lower()): part for other in self.walk() for role, part in enumerate(other)}
        return Name(*(known.get((role, part.lower()), part) for role, part in enumerate(_canonical(name))))

    def write(self, name: Name, manifest: bytes, list_blob: Path | None, replaced: Iterable[str]) -> None:
        """Give the name to a manifest in the old tree and, if there is one, to a list in the new tree."""
        old, new = Path(self._old, *name), Path(self._new_path(name))
        fits_old_tree = not (_WINDOWS and ":" in name.host)
        written = []
        if fits_old_tree:
            written.append(self._write(OLD, old, manifest))
        if list_blob:
            written.append(self._link(new, list_blob))
        elif not fits_old_tree:
            written.append(self._write(NEW, new, manifest))
        # What is left in the new tree would hide the name. Compare files, not paths: a disk may ignore case.
        own = [path.lstat() for path in written]
        others = ((path, disk.stat(path, follow_links=False)) for path in replaced)
        self.remove([path for path, file in others if file and not any(os.path.samestat(file, each) for each in own)])

    def remove(self, paths: Iterable[str]) -> None:
        for path in map(Path, paths):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for folder in path.parents[:3]:
                    folder.rmdir()

    def _new_path(self, name: Name) -> str:
        host = _NEW_DEFAULT_HOST if _is_default(name.host) else name.host.replace(":", "%3A")
        return _join(self._new, host, *name[1:])

    def _write(self, tree: str, path: Path, data: bytes) -> Path:
        staged = self._staged(tree)
        staged.write_bytes(data)
        disk.publish(staged, path)
        return path

    def _link(self, path: Path, blob: Path) -> Path:
        """A link ends when an older Ollama removes or replaces the model, but a copy would go on hiding the name."""
        path.parent.mkdir(parents=True, exist_ok=True)
        target = Path(os.path.relpath(blob, path.parent))
        with suppress(OSError):
            if not _WINDOWS and (path.parent / target).exists():  # it is not if a folder on the way is itself a link
                staged = self._staged(NEW)
                staged.symlink_to(target)
                return staged.replace(path)
        return self._write(NEW, path, blob.read_bytes())

    def _staged(self, tree: str) -> Path:
        staged = self._root / tree / _STAGED
        staged.parent.mkdir(exist_ok=True)
        staged.unlink(missing_ok=True)  # a link left by a kill would lead the next write into a blob
        return staged


def _join(*parts: str) -> str:
    return os.sep.join(parts)  # noqa: PTH118


def _is_default(host: str) -> bool:
    return host.lower() in (DEFAULT_HOST, _NEW_DEFAULT_HOST)


def _canonical(name: Name) -> Name:
    return name._replace(host=DEFAULT_HOST) if _is_default(name.host) else name


def _host_in(folder_name: str) -> str:
    return DEFAULT_HOST if _is_default(folder_name) else folder_name.replace("%3A", ":").replace("%3a", ":")


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError as error:
        if disk.is_absent(error):
            return []
        raise
