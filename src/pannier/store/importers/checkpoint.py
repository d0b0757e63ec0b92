"""A folder saved by transformers: its JSON files, and its tensors, read a few rows at a time."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pannier.errors import InvalidRequestError

Floats = NDArray[np.float32]

USE_GGUF = "use a GGUF of this model instead"

_INDEX = "model.safetensors.index.json"
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Floats]  # start and stop, on the first axis
    row_group: int = 1  # rows must be asked for in multiples of this

    def map(self, change: Callable[[Floats], Floats], row_group: int = 1) -> Tensor:
        return replace(self, rows=lambda start, stop: change(self.rows(start, stop)), row_group=row_group)


@dataclass(frozen=True, slots=True)
class _Stored:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> Floats:
        storage, row = np.dtype(_STORAGE[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + start * row * storage.itemsize
        values = np.fromfile(self.path, storage, (stop - start) * row, offset=offset).reshape(-1, *self.shape[1:])
        if self.dtype == "BF16":  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def parse[T](value: object, kind: type[T], file: str) -> T:
    """Check the contents of one of the checkpoint's files against a type."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"cannot import this {file}: {_in_plain_words(error, value)}; {USE_GGUF}") from None


def _in_plain_words(error: msgspec.ValidationError, value: Any) -> str:
    if error.__cause__:  # a check of ours
        return str(error.__cause__)
    problem, _, place = str(error).rpartition("`$") if "`$" in str(error) else (str(error), "", "")
    path = place.rstrip("`").partition("[...]")[0]
    if missing := re.match(r"Object missing required field `(\w+)`", problem):
        return f"it lacks the setting {f'{path}.{missing[1]}'.lstrip('.')}"
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        value = value[key or int(index)]
    return (
        f"{path.lstrip('.') or 'its content'} is {json.dumps(value, ensure_ascii=False)[:80]}, which is not supported"
    )


class Checkpoint:
    """Importers take each tensor by name and shape, so that nothing is missing, misshapen or left behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = self.read("config.json", dict[str, Any])

    @property
    def text_config(self) -> object:
        """The language model's part of config.json."""
        return self.config.get("text_config", self.config)

    def has(self, file: str) -> bool:
        return (self._folder / file).is_file()

    def read_text(self, file: str) -> str:
        try:
            return self._path(file).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{file} is not UTF-8 text; save it as UTF-8") from None

    def read[T](self, file: str, kind: type[T]) -> T:
        try:
            return parse(json.loads(self.read_text(file)), kind, file)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{file} is not valid JSON: {error}") from None

    def read_optional[T](self, file: str, kind: type[T]) -> T:
        """A missing file reads as an empty object."""
        return self.read(file, kind) if self.has(file) else parse({}, kind, file)

    def prefix_of(self, ending: str) -> str | None:
        """What stands before the rest of a tensor's name. It varies with the class and version that saved it."""
        return next((name.removesuffix(ending) for name in self._left if f".{name}".endswith(f".{ending}")), None)

    def take(self, name: str, *shape: int) -> Tensor:
        if (stored := self._left.pop(name, None)) is None:
            raise InvalidRequestError(f"the checkpoint lacks the tensor {name}; is one of its files missing?")
        if stored.shape != shape:
            raise InvalidRequestError(f"the tensor {name} has shape {stored.shape}, but config.json implies {shape}")
        if stored.dtype not in _STORAGE:
            raise InvalidRequestError(f"the tensor {name} is {stored.dtype}; only F32, F16 and BF16 can be imported")
        return Tensor(shape, stored.rows)

    def take_layer(self, source: str, target: str, *shape: int) -> dict[str, Tensor]:
        """A linear layer's or a norm's weight, and its bias if it has one, under their GGUF names."""
        taken = {f"{target}.weight": self.take(f"{source}.weight", *shape)}
        if f"{source}.bias" in self._left:
            taken[f"{target}.bias"] = self.take(f"{source}.bias", shape[0])
        return taken

    def discard(self, *name_parts: str) -> None:
        """Pass over tensors that play no part in inference."""
        for name in [name for name in self._left if any(part in name for part in name_parts)]:
            del self._left[name]

    def check_all_taken(self) -> None:
        if self._left:
            raise InvalidRequestError(
                f"the checkpoint has {len(self._left)} tensors that its architecture does not use, "
                f"such as {min(self._left)}; {USE_GGUF}"
            )

    @cached_property
    def _left(self) -> dict[str, _Stored]:
        return {name: stored for file in self._shards() for name, stored in self._list(file).items()}

    def _shards(self) -> list[str]:
        if self.has("model.safetensors"):
            return ["model.safetensors"]
        if self.has(_INDEX):
            weight_map = self.read(_INDEX, dict[str, Any]).get("weight_map")
            return sorted(set(parse(weight_map, dict[str, str], _INDEX).values()))
        if files := sorted(path.name for path in self._folder.glob("model*.safetensors")):
            return files
        raise InvalidRequestError("the checkpoint has no model*.safetensors; other formats cannot be imported")

    def _list(self, file: str) -> dict[str, _Stored]:
        path = self._path(file)
        try:
            # The library checks the header against the file, but reads neither BF16 without torch nor unmapped.
            with safe_open(path, "numpy"), path.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(size))
        except SafetensorError as error:
            raise InvalidRequestError(f"{file} is damaged or incomplete ({error}); download it again") from None
        header.pop("__metadata__", None)
        return {
            name: _Stored(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
            for name, entry in header.items()
        }

    def _path(self, file: str) -> Path:
        # The checkpoint's own files name some of the others, and must not reach outside the folder.
        if Path(file).anchor or ".." in Path(file).parts or not self.has(file):
            raise InvalidRequestError(f"the checkpoint lacks {file}; import the model's whole folder")
        return self._folder / file
