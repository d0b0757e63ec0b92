"""Dataclass fields that are read from environment variables, and that describe themselves."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from pannier.errors import PannierError


class SettingError(PannierError):
    """A setting has a value that cannot be used."""


@dataclass(frozen=True, slots=True)
class Variable:
    """The environment variable behind a field."""

    name: str
    parse: Callable[[str], object]
    default: str  # as the manual words it
    meaning: str


def _variable(name: str, parse: Callable[[str], object], default: str, meaning: str) -> dict[str, Variable]:
    return {"variable": Variable(name, parse, default, meaning)}


def unquoted(text: str) -> str:
    """Windows' `set` and Docker's env files keep the quotes around a value."""
    return text.strip("\"'").strip() if text.startswith(('"', "'")) else text


class FromEnvironment:
    """Base of a dataclass whose fields are all made by `setting` or `computed`."""

    @classmethod
    def variables(cls) -> dict[str, Variable]:
        """The variable behind each field, in the order of the manual."""
        settings: Any = cls
        return {each.name: each.metadata["variable"] for each in fields(settings)}

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> Self:
        """Read the settings. An empty variable counts as unset; a bad one raises SettingError with its name."""
        values = {}
        for name, variable in cls.variables().items():
            if text := unquoted(env.get(variable.name, "").strip()):
                try:
                    values[name] = variable.parse(text)
                except (ValueError, OSError) as error:
                    raise SettingError(f"{variable.name}: {error}") from None
        return cls(**values)


def setting[T](
    default: T, name: str, parse: Callable[[str], T], worded: str, meaning: str, *, secret: bool = False
) -> T:
    return field(default=default, repr=not secret, metadata=_variable(name, parse, worded, meaning))


def computed[T](default: Callable[[], T], name: str, parse: Callable[[str], T], worded: str, meaning: str) -> T:
    return field(default_factory=default, metadata=_variable(name, parse, worded, meaning))
