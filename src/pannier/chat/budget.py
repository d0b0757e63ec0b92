"""Runs templates, which come with models and are not trusted, within limits of time and size.

Work starts on the event loop, where it costs no thread hop. Once it turns out to be slow it is dropped and begun
again on a thread, so it must have no effect but its result.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pannier.errors import InvalidRequestError

TIME_LIMIT_S = 10.0
_LOOP_TIME_LIMIT_S = 0.005
_LOOP_INPUT_CHARS = 200_000
_FREE_CHARS = 8_000_000
_CHARS_PER_INPUT_CHAR = 32
_PADDING = re.compile(r"%(?:\([^)]{0,200}\))?([-+ #_^\d.\[\]*]+)")


class _Interrupted(BaseException):
    """Not an Exception, so that no template engine catches it."""


@dataclass(slots=True)
class _Budget:
    deadline: float
    max_chars: int
    on_loop: bool
    stored_chars: int = 0


_current = ContextVar("budget", default=_Budget(math.inf, 2**62, on_loop=False))  # noqa: B039
_threads = ThreadPoolExecutor(4, "template")  # our own, so that slow templates cannot hold up a model's load


async def run[T](work: Callable[[], T], input_chars: int = 0) -> T:
    """Call `work` under a budget that suits the size of its input."""
    if input_chars <= _LOOP_INPUT_CHARS:
        with suppress(_Interrupted):
            return _within(work, input_chars, on_loop=True)
    return await asyncio.get_running_loop().run_in_executor(_threads, call, work, input_chars)


def call[T](work: Callable[[], T], input_chars: int = 0) -> T:
    """The same, for a caller that is on a thread already."""
    try:
        return _within(work, input_chars, on_loop=False)
    except _Interrupted:
        raise InvalidRequestError(
            f"the template did not finish within {TIME_LIMIT_S:g} s; send fewer messages or correct the template"
        ) from None


def _within[T](work: Callable[[], T], input_chars: int, on_loop: bool) -> T:
    deadline = time.monotonic() + (_LOOP_TIME_LIMIT_S if on_loop else TIME_LIMIT_S)
    outer = _current.set(_Budget(deadline, _FREE_CHARS + _CHARS_PER_INPUT_CHAR * input_chars, on_loop))
    try:
        return work()
    finally:
        _current.reset(outer)


def leave_loop() -> None:
    """Say that what follows is slow and cannot be interrupted."""
    if _current.get().on_loop:
        raise _Interrupted


def check_time() -> None:
    if time.monotonic() > _current.get().deadline:
        raise _Interrupted


def max_chars() -> int:
    return _current.get().max_chars


def check_size(chars: int) -> None:
    """Call this before making a value of that size."""
    if chars > _LOOP_INPUT_CHARS:
        leave_loop()
        check_time()
        if chars > max_chars():
            raise InvalidRequestError(f"the template makes more than {max_chars()} characters; correct the template")


def check_format(pattern: str, values: Collection[Any]) -> None:
    """Call this before filling a pattern of `%` verbs, which can pad or repeat its values."""
    widths = " ".join(_PADDING.findall(pattern))
    largest = max((abs(value) for value in values if isinstance(value, int)), default=0)
    padding = written_width(widths) + widths.count("*") * largest
    check_size(padding + pattern.count("%") * max(map(_weight, values), default=0))


def written_width(specification: str) -> int:
    """The most padding that the numbers in a format's specification ask for."""
    return sum(int(digits[:18]) for digits in re.findall(r"[^\D0]\d*", specification))


def store[T](value: T, times: int = 1) -> T:
    """Count a value that goes into a container: a few references can stand for a huge text once printed."""
    budget = _current.get()
    budget.stored_chars += _weight(value) * max(times, 0)
    check_size(budget.stored_chars)
    return value


def _weight(value: Any) -> int:
    if isinstance(value, str):
        return len(value) + 1
    if isinstance(value, dict | list | tuple):
        check_time()
        return 1 + sum(map(_weight, value.items() if isinstance(value, dict) else value))
    return 1
