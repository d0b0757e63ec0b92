"""The stored keys: a private JSON file of names, hashes and limits."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

import filelock
import msgspec

from pannier.api.keys.rules import Key, Keys
from pannier.errors import InvalidRequestError, PannierError
from pannier.private_files import make_private_folder, write_private

VERSION = 1
_LOCK_WAIT_S = 5

log = logging.getLogger("pannier.api")


class _Versioned(msgspec.Struct):
    version: int


class _Content(_Versioned, forbid_unknown_fields=True):
    keys: list[Key]


class KeyFile:
    """Follows the file, which another server of this user may write too. Raises if it cannot be read at first."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "keys.json"
        self.on_change: Callable[[Keys], None] = lambda keys: None
        self._seen = self._signature()
        self._keys = self._read()

    def current(self) -> Keys | None:
        """None if no key was ever stored. A file that is lost or damaged changes nothing, so it opens no door."""
        if (signature := self._signature()) != self._seen:
            self._seen = signature
            self._reload()
        return self._keys

    async def change(self, edit: Callable[[Keys], Keys]) -> None:
        await asyncio.to_thread(self._rewrite, edit)
        self._seen = self._signature()
        self._reload()

    def _reload(self) -> None:
        try:
            keys = self._read()
        except PannierError as error:
            log.error("The keys stay as they were: %s.", error)
            return
        if keys is not None:
            self._keys = keys
            self.on_change(keys)
        elif self._keys is not None:
            log.warning("%s is gone. Its keys are still required, until the server restarts.", self.path)

    def _signature(self) -> tuple[int, ...]:
        try:
            status = os.stat(self.path)  # noqa: PTH116 (this runs for every request)
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> Keys | None:
        try:
            return _parse(self.path.read_bytes())
        except OSError as error:
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_absent and not any(map(_dangles, (self.path, self.path.parent))):
                return None
            raise PannierError(
                f"cannot read the keys in {self.path} ({error.strerror}); let the server read it, or set PANNIER_STATE"
            ) from None
        except (ValueError, msgspec.DecodeError, InvalidRequestError) as error:
            raise PannierError(
                f"cannot use the keys in {self.path} ({error}); correct or restore it, or delete it to start with none"
            ) from None

    def _rewrite(self, edit: Callable[[Keys], Keys]) -> None:
        try:
            make_private_folder(self.path.parent)
            with filelock.FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_WAIT_S):
                stored = self._read()
                keys = edit((self._keys or {}) if stored is None else stored)
                text = msgspec.json.format(msgspec.json.encode(_Content(VERSION, list(keys.values()))))
                write_private(self.path.resolve(), text + b"\n")
        except OSError as error:
            raise PannierError(
                f"cannot write {self.path} ({error.strerror or 'another server holds its lock'}), so no key was "
                "changed; let the server write to that folder, or set PANNIER_STATE"
            ) from None


def _dangles(path: Path) -> bool:
    """As a link into a volume that is not mounted does."""
    return path.is_symlink() and not path.exists()


def _parse(content: bytes) -> Keys:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
        raise ValueError(f"it has version {version}, and this Pannier reads {VERSION}: a newer one may have written it")
    keys = msgspec.json.decode(text, type=_Content).keys
    if not len(keys) == len({key.sha256 for key in keys}) == len({key.name.casefold() for key in keys}):
        raise ValueError("a name or a hash is listed twice")
    return {key.sha256: key for key in keys}
