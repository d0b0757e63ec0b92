"""Settings for single models, from a TOML file with one table per model."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_EXAMPLES = 'the settings are written like pinned = true, devices = ["CUDA0"], cache_type = "q8_0" and parallel = 4'


@dataclass(frozen=True, slots=True)
class ModelSettings:
    """What the operator asks for one model. None leaves it to the server's own settings."""

    pinned: bool = False
    devices: tuple[str, ...] | None = None
    cache_type: str | None = None
    parallel: int | None = None


def parse_cache_type(text: str) -> str:
    if text.lower() not in CACHE_TYPES:
        raise ValueError(f"{text!r} is not a cache type; use one of {', '.join(CACHE_TYPES)}")
    return text.lower()


def model_key(name: str) -> str:
    """One spelling for the ways to write a model's name."""
    return name.strip().lower().removeprefix("registry.ollama.ai/").removeprefix("library/").removesuffix(":latest")


def read_model_settings(path: Path) -> dict[str, ModelSettings]:
    """Return the settings by `model_key`. Raises ValueError with the file, the model and the cause."""
    import tomllib  # most commands never read the file

    try:
        tables = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}; {_remedy(text, str(error))}") from None
    models: dict[str, ModelSettings] = {}
    for name, table in tables.items():
        try:
            if stray := _stray(model_key(name)):
                raise ValueError(f"no model's name has {stray}; type the name again")
            if model_key(name) in models:
                raise ValueError("the model is listed twice")
            models[model_key(name)] = _settings(table)
        except ValueError as error:
            raise ValueError(f"{path}: {name!r}: {error}") from None
    return models


def _remedy(text: str, error: str) -> str:
    """By the line that the error names, or else the last."""
    lines, place = text.split("\n"), re.search(r"at line (\d+)", error)
    line = lines[int(place[1]) - 1 if place else -1].strip(" \t")
    if stray := _stray(line.partition("#")[0]):
        return f"that line has {stray}; type it again with plain spaces and quotes"
    if line.startswith("```"):
        return "remove the lines of backquotes, which are not part of the settings"
    if "twice" in error or "overwrite" in error:
        return "give each model, and each of its settings, once"
    if line.startswith("["):
        return 'start each model with its name in quotes, like ["qwen3:8b"]'
    return _EXAMPLES


def _stray(text: str) -> str | None:
    """Names the first character that a web page or a word processor would have put there."""
    found = re.search(r"[^\t -~]", text)
    return found and f"U+{ord(found[0]):04X} ({unicodedata.name(found[0], 'a control character').lower()})"


def _settings(table: object) -> ModelSettings:
    if not isinstance(table, dict):
        raise ValueError('it is not a table; put each setting under a model, like ["qwen3:8b"]')
    return ModelSettings(**{key: _value(key, value) for key, value in table.items()})


def _value(key: str, value: object) -> Any:
    match key, value:
        case _, dict():
            raise ValueError('a name with a dot needs quotes, like ["llama3.2"]')
        case "pinned", bool():
            return value
        case "devices", [*names] if names and all(isinstance(name, str) for name in names):
            return tuple(names)
        case "cache_type", str(text):
            return parse_cache_type(text)
        case "parallel", int(count) if count > 0 and not isinstance(count, bool):
            return count
    raise ValueError(f"cannot use {key} = {value!r}; {_EXAMPLES}")
