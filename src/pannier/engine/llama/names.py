"""ggml's numbers for types and operations, which a new version may change, by their names."""

import functools
import itertools

from pannier.engine.llama.library import lib, text


@functools.cache
def type_named(name: str) -> int:
    return next(number for number in itertools.count() if type_name(number) == name)


@functools.cache
def operation_named(name: str) -> int:
    return next(number for number in itertools.count() if text(lib.ggml_op_name(number)) == name)


@functools.cache
def type_name(number: int) -> str:
    return text(lib.ggml_type_name(number))
