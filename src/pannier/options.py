"""Ollama's `options`: one typed table, checked the same way for requests, Modelfiles and the chat prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pannier.errors import InvalidRequestError

INT32_MAX = 2**31 - 1
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024
_TYPE_NAMES = {int: "integer", float: "float32", bool: "boolean", list: "array"}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True, slots=True)
class Rule:
    """What one option means. A number beyond its bounds counts as the nearer one."""

    help: str
    type: type  # int, float, bool, or list (of strings)
    low: float = -math.inf
    high: float = math.inf
    off: float | None = None  # what zero and less stand for, where they cannot be meant as numbers


def _option(
    default: Any, help: str, type: type, low: float = -math.inf, high: float = math.inf, off: float | None = None
) -> Any:
    return field(default=default, metadata={"rule": Rule(help, type, low, high, off)})


@dataclass(frozen=True, slots=True)
class Options:
    """Every option, with its default."""

    temperature: float = _option(0.8, "Randomness; 0 always takes the likeliest token", float, 0, 100)
    top_k: int = _option(40, "Draw from this many of the likeliest tokens; 0 keeps all", int, -1, INT32_MAX)
    top_p: float = _option(0.9, "Draw from the likeliest tokens that add up to this probability", float, 0, 1)
    min_p: float = _option(0.0, "Drop tokens less likely than this share of the likeliest", float, 0, 1)
    typical_p: float = _option(1.0, "Locally typical sampling; 1 is off", float, 0, 1)
    repeat_penalty: float = _option(1.0, "Penalty on recent tokens; 1 is off", float, 0.01, 100, off=1)
    repeat_last_n: int = _option(64, "How many recent tokens the penalties look at; -1 is all", int, -1, INT32_MAX)
    presence_penalty: float = _option(0.0, "Penalty on a token for having appeared", float, -100, 100)
    frequency_penalty: float = _option(0.0, "Penalty on a token for each time it appeared", float, -100, 100)
    seed: int = _option(-1, "Seed of the random draws; -1 picks one", int, -(2**63), 2**64 - 1)
    num_predict: int = _option(
        -1, "Most tokens to generate, thinking included; -1 is no limit", int, -1, INT32_MAX, off=-1
    )
    stop: tuple[str, ...] = _option((), "Strings that end the answer", list)
    num_keep: int = _option(4, "Leading tokens that survive a shift; -1 is the whole prompt", int, -1, INT32_MAX)
    num_ctx: int = _option(0, "Most tokens of prompt and answer together; 0 is the model's length", int, 0, INT32_MAX)
    num_batch: int = _option(0, "Tokens read in one step; 0 is automatic", int, 0, 2**17)
    num_gpu: int = _option(-1, "Layers to put on GPUs; -1 is automatic", int, -1, INT32_MAX)
    main_gpu: int = _option(-1, "Put the whole model on this GPU; -1 is automatic", int, -1, INT32_MAX)
    num_thread: int = _option(0, "CPU threads; 0 is automatic", int, 0, 1024)
    use_mmap: bool | None = _option(None, "Map the weights rather than read them", bool)
    draft_num_predict: int = _option(0, "Accepted for Ollama's sake: the draft length is measured", int, 0, 1024)


RULES: dict[str, Rule] = {option.name: option.metadata["rule"] for option in fields(Options)}


def resolve(requested: Mapping[str, Any], of_model: Mapping[str, Any]) -> Options:
    """Take each option from the request, else from the model, else its default."""
    chosen = check(requested)
    try:
        inherited = check({name: value for name, value in of_model.items() if name not in chosen})
    except InvalidRequestError as error:
        raise InvalidRequestError(f"the model's {error}; set it in the request or create the model again") from None
    return Options(**inherited, **chosen)


def recommended(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling that a GGUF asks for. It ranks below the model's parameters."""
    found = {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    # Rounding undoes the file's float32.
    return {
        name: round(value, 6)
        for name, value in found.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def check(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in their proper types. Nulls, empty strings and unknown names are left out."""
    return {name: _checked(name, value) for name, value in values.items() if name in RULES and _is_set(value)}


def _is_set(value: Any) -> bool:
    return value is not None and value != ""


def parse(name: str, text: str) -> int | float | bool | list[str]:
    """Read a value as it is written in a Modelfile or after `/set parameter`. A stop string gives a list of one."""
    if name not in RULES:
        raise InvalidRequestError(f'unknown parameter "{name}"; the parameters are {", ".join(RULES)}')
    value = _from_text(name, text)
    _checked(name, value)
    return value


def _from_text(name: str, text: str) -> int | float | bool | list[str]:
    kind = RULES[name].type
    try:
        return [text] if kind is list else _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except KeyError, ValueError:
        raise _wrong_type(name) from None


def _checked(name: str, value: Any) -> Any:
    rule = RULES[name]
    if isinstance(value, str):
        value = _from_text(name, value)
    if rule.type is list:
        return _checked_strings(name, value)
    if type(value) not in ((bool,) if rule.type is bool else (int, float)):
        raise _wrong_type(name)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequestError(f'option "{name}" must be a finite number, not {value}')
    within = rule.type(min(max(value, rule.low), rule.high))
    return rule.type(rule.off) if rule.off is not None and (value <= 0 or not within) else within


def _checked_strings(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise InvalidRequestError(f"{_wrong_type(name)} of strings")
    if len(value) > MAX_STOP_STRINGS or any(len(item) > MAX_STOP_CHARS for item in value):
        raise InvalidRequestError(
            f'option "{name}" takes at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_CHARS} characters'
        )
    return tuple(item for item in value if item)


def _wrong_type(name: str) -> InvalidRequestError:
    return InvalidRequestError(f'option "{name}" must be of type {_TYPE_NAMES[RULES[name].type]}')
