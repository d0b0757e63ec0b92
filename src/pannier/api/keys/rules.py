"""API keys, and the rules for changing the stored ones. Pure."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pannier.api.failures import HttpError
from pannier.errors import InvalidRequestError, NotFoundError

type Limit = Annotated[int, Meta(ge=0, lt=2**31)]  # 0 is no limit
type Priority = Literal["interactive", "batch"]

_NAME = re.compile(r"\w[\w.@-]{0,63}")


class Key(Struct, frozen=True, forbid_unknown_fields=True):
    """What the server knows of a key. A key is random and long, so a plain hash keeps it secret."""

    name: str
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    created: Annotated[str, Meta(min_length=1)]  # checked in the file; empty for a key from the environment
    admin: bool = False
    priority: Priority = "interactive"
    parallel: Limit = 0
    tokens_per_minute: Limit = 0
    answer_tokens: Limit = 0

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InvalidRequestError(
                "a key's name has 1 to 64 letters, digits and any of _ . @ -, and starts with none of . @ -"
            )

    @property
    def is_stored(self) -> bool:
        return bool(self.created)


type Keys = Mapping[str, Key]  # by hash


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def find(keys: Keys, name: str) -> Key | None:
    return next((key for key in keys.values() if key.name.casefold() == name.casefold()), None)


def stored_key(stored: Keys, environment: Keys, name: str) -> Key:
    if key := find(stored, name):
        return key
    if find(environment, name):
        raise HttpError(409, "that key is in PANNIER_API_KEYS or PANNIER_ADMIN_KEYS; change it there, and restart")
    raise NotFoundError("no key has that name; `pannier keys list` shows the names")


def added(stored: Keys, environment: Keys, key: Key) -> Keys:
    if taken := find({**stored, **environment}, key.name):
        raise HttpError(409, f'a key is named "{taken.name}" already; choose another name, or remove that key')
    if not (key.admin or _has_admin(stored, environment)):
        raise HttpError(
            409,
            "the first key closes the server to all who have none, so it must be able to manage the others; "
            "begin with your own: `pannier keys add NAME --admin`",
        )
    return {**stored, key.sha256: key}


def replaced(stored: Keys, environment: Keys, old: Key, new: Key | None) -> Keys:
    """With a key changed or, for None, removed."""
    keys = {**stored, old.sha256: new} if new else {sha256: key for sha256, key in stored.items() if key != old}
    if old.admin and not _has_admin(keys, environment):
        raise HttpError(
            409,
            f'"{old.name}" is the last admin key, and nobody could manage the server without it; add another first. '
            "To do without keys, stop the server and delete keys.json in PANNIER_STATE",
        )
    return keys


def _has_admin(stored: Keys, environment: Keys) -> bool:
    return any(key.admin for key in (*stored.values(), *environment.values()))
