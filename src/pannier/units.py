"""Durations and sizes, as people write and read them."""

import re

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_TERM.pattern})+)")
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgt])(i?)b?|b?)", re.IGNORECASE)
_LONGEST = 64  # characters; it keeps every value finite


def parse_duration(text: str) -> float:
    """Return the seconds in a Go duration such as `1h30m`, `-1s` or `0`. Raises ValueError."""
    if len(text) > _LONGEST or not _DURATION.fullmatch(text):
        raise ValueError(f"{text[:_LONGEST]!r} is not a duration; write it like 90s, 10m or 1h30m")
    seconds = sum((float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text)), 0.0)
    return -seconds if text.startswith("-") else seconds


def parse_size(text: str) -> int:
    """Return the bytes in `10.6GiB`, `500MB` or `1024`. A bare `G` is binary, as in systemd. Raises ValueError."""
    if len(text) > _LONGEST or not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text[:_LONGEST]!r} is not a size; write it like 512MiB or 10.6GiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary or not match[0].lower().endswith("b") else 1000
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int(base**power))


def format_size(count: float) -> str:
    """Write a number of bytes in binary units: `10.6 GiB`, `448 MiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 1 << power:
            return f"{count / (1 << power):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"
