"""Model names: `[scheme://][host/][namespace/]model[:tag]`."""

import re
from typing import NamedTuple

from pannier.errors import InvalidRequestError

DEFAULT_HOST = "registry.ollama.ai"
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"

# No part can be empty, start with a dot or hold a separator, so a name is always a safe relative path.
_PARTS = {
    "host": (re.compile(r"\w[\w.:-]{0,254}", re.ASCII), "at most 255 letters, digits and _ - . :"),
    "namespace": (re.compile(r"\w[\w-]{0,79}", re.ASCII), "at most 80 letters, digits and _ -"),
    "model": (re.compile(r"\w[\w.-]{0,79}", re.ASCII), "at most 80 letters, digits and _ - ."),
    "tag": (re.compile(r"\w[\w.-]{0,79}", re.ASCII), "at most 80 letters, digits and _ - ."),
}
_PATTERNS = [pattern for pattern, _ in _PARTS.values()]
_DIGEST = re.compile(r"(?:sha256[:-])?([0-9a-f]{12,64})(?::latest)?")


class Name(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str

    def __str__(self) -> str:
        """The short form: without the default host and namespace, always with the tag."""
        if self.host.lower() != DEFAULT_HOST:
            return self.full
        if self.namespace.lower() != DEFAULT_NAMESPACE:
            return f"{self.namespace}/{self.model}:{self.tag}"
        return f"{self.model}:{self.tag}"

    @property
    def full(self) -> str:
        return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"

    @property
    def repository(self) -> str:
        return f"{self.namespace}/{self.model}"

    @property
    def problem(self) -> str | None:
        """Why this name is not valid, if it is not."""
        for (role, (pattern, rule)), part in zip(_PARTS.items(), self, strict=True):
            if not pattern.fullmatch(part):
                return f"its {role} must start with a letter, a digit or _ and have {rule}"
        return None


def parse_name(text: str) -> Name:
    if not text:
        raise InvalidRequestError("model is required")
    path = text.removesuffix(":local").removeprefix("https://").removeprefix("http://")
    *folders, last = path.rsplit("/", 2)
    model, colon, tag = last.partition(":")
    host, namespace = [*[DEFAULT_HOST, DEFAULT_NAMESPACE][: 2 - len(folders)], *folders]
    name = Name(host, namespace, model, tag if colon else DEFAULT_TAG)
    if name.problem:
        raise InvalidRequestError(f"invalid model name {text[:200]!r}: {name.problem}")
    return name


def is_valid_part(position: int, part: str) -> bool:
    return _PATTERNS[position].fullmatch(part) is not None


def digest_in(name: Name) -> str:
    """The digits of a name that can be read as a digest, or as 12 or more of its first digits; otherwise ""."""
    match = _DIGEST.fullmatch(str(name).lower())
    return match[1] if match else ""
