"""Reads the header of a GGUF file, trusting none of its counts, lengths or offsets."""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pannier.errors import InvalidRequestError
from pannier.store.ggml import FILE_TYPES, TENSOR_TYPES, ValueType

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_ITEMS = 1 << 22  # in all arrays together; the largest vocabularies have a third of that
MAX_EAGER_ITEMS = 1024  # per-layer arrays are shorter, vocabularies longer

ReadRange = Callable[[int, int], bytes]  # (offset, length) to the bytes there

_CODES = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by ValueType
_WINDOW_BYTES = 2 << 20
_RUN = 256
# Steps over a run of short strings inside the regex engine: three times as fast as a loop, on half a million tokens.
_SHORT_STRINGS = re.compile(
    b"(?:%b){%d}+" % (b"|".join(re.escape(struct.pack("<Q", n)) + b".{%d}+" % n for n in range(256)), _RUN), re.DOTALL
)


class HeaderError(InvalidRequestError):
    """The file is not a sound GGUF."""


class Tensor(NamedTuple):
    name: str
    type: int  # a key of TENSOR_TYPES
    shape: tuple[int, ...]  # fastest dimension first
    offset: int  # from Header.data_offset
    size: int  # in bytes


class Field(NamedTuple):
    """How a metadata entry is stored, for those who write it again."""

    type: ValueType
    item_type: ValueType | None  # of an array
    start: int  # of the key, in the file
    end: int


@dataclass(frozen=True, slots=True)
class LazyArray:
    """An array that is left in the file until someone needs it."""

    length: int
    load: Callable[[], list[Any]]

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]  # arrays are lists, or LazyArray above MAX_EAGER_ITEMS
    fields: dict[str, Field]
    tensors: tuple[Tensor, ...]
    alignment: int
    data_offset: int
    file_size: int

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def file_type(self) -> str:
        number = self.metadata.get("general.file_type")
        return FILE_TYPES.get(number, "unknown") if isinstance(number, int) else "unknown"

    def of_architecture(self, key: str, default: Any = None) -> Any:
        """The value of `<architecture>.<key>`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def array(self, key: str) -> list[Any]:
        """The whole of an array, read from the file if need be; empty if the key is absent."""
        value = self.metadata.get(key, [])
        return value.load() if isinstance(value, LazyArray) else list(value)


def read_header(path: Path | str) -> Header:
    return parse_header(partial(read_range, Path(path)), Path(path).stat().st_size)


def read_range(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def parse_header(read: ReadRange, file_size: int) -> Header:
    """Read a header through `read`, in a few large steps, so that it can be a ranged download."""
    cursor = _Cursor(read, 0, file_size)
    if file_size < 4 or cursor.take(4) != b"GGUF":
        raise HeaderError("this is not a GGUF file: it does not start with 'GGUF'")
    version, tensor_count, key_count = cursor.unpack("<IQQ")
    if version not in (2, 3):
        raise HeaderError(f"GGUF version {version} cannot be read, only little-endian 2 and 3; get a newer file")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise HeaderError(f"the GGUF claims {tensor_count} tensors and {key_count} keys; the limit is {MAX_ENTRIES}")
    metadata, fields = _read_metadata(cursor, key_count)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or not 0 < alignment <= 1 << 20 or alignment & (alignment - 1):
        raise HeaderError("the GGUF's general.alignment is not a power of two up to 1 MiB")
    tensors = tuple(_read_tensor(cursor) for _ in range(tensor_count))
    header = Header(metadata, fields, tensors, alignment, aligned(cursor.position, alignment), file_size)
    _check_tensors(header)
    return header


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _read_metadata(cursor: _Cursor, count: int) -> tuple[dict[str, Any], dict[str, Field]]:
    metadata: dict[str, Any] = {}
    fields: dict[str, Field] = {}
    for _ in range(count):
        start, key, kind = cursor.position, cursor.string(), cursor.value_type()
        if key in metadata:
            raise HeaderError(f"the GGUF has the key {key[:100]!r} twice")
        item_type = cursor.value_type() if kind is ValueType.ARRAY else None
        metadata[key] = cursor.items(kind, 1)[0] if item_type is None else cursor.array(item_type)
        fields[key] = Field(kind, item_type, start, cursor.position)
    return metadata, fields


def _read_tensor(cursor: _Cursor) -> Tensor:
    name = cursor.string()
    (rank,) = cursor.unpack("<I")
    if rank > 4:
        raise HeaderError(f"tensor {name[:100]!r} has {rank} dimensions; GGUF allows 4")
    *shape, type_id, offset = cursor.unpack(f"<{rank}QIQ")
    kind = TENSOR_TYPES.get(type_id)
    if kind is None:
        raise HeaderError(f"tensor {name[:100]!r} has type {type_id}, which llama.cpp does not run; get another file")
    if math.prod(shape[:1]) % kind.block_elements or max(shape, default=0) >= 1 << 63:
        raise HeaderError(f"tensor {name[:100]!r} has the shape {shape}, which is impossible for {kind.name}")
    return Tensor(name, type_id, tuple(shape), offset, math.prod(shape) // kind.block_elements * kind.block_bytes)


def _check_tensors(header: Header) -> None:
    if len({tensor.name for tensor in header.tensors}) < len(header.tensors):
        raise HeaderError("the GGUF has two tensors of one name")
    end = 0
    for tensor in sorted(header.tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset < end or tensor.offset % header.alignment:
            raise HeaderError(f"tensor {tensor.name[:100]!r} overlaps another or is misaligned; the GGUF is damaged")
        end = tensor.offset + tensor.size
    if header.tensors and header.data_offset + end > header.file_size:
        raise _cut_short(header.data_offset + end, header.file_size)


def _cut_short(needed: int, file_size: int) -> HeaderError:
    return HeaderError(f"the GGUF needs {needed} bytes but has {file_size}; it is damaged or was not copied whole")


class _Cursor:
    """A position in the part of a file from `start` to `end`. Every read is checked against `end`."""

    def __init__(self, read: ReadRange, start: int, end: int) -> None:
        self._read, self._start, self._end = read, start, end
        self._window = b""  # the bytes from `_start` on
        self._at = 0
        self._item_count = 0

    @property
    def position(self) -> int:
        return self._start + self._at

    def take(self, count: int) -> bytes:
        if self._at + count > len(self._window):
            if self.position + count > self._end:
                raise _cut_short(self.position + count, self._end)
            if self.position + count > MAX_HEADER_BYTES:
                raise HeaderError(f"the GGUF's header is longer than the limit of {MAX_HEADER_BYTES} bytes")
            self._start, self._at = self.position, 0
            self._window = self._read(self._start, min(max(count, _WINDOW_BYTES), self._end - self._start))
            if len(self._window) < count:
                raise _cut_short(self._start + count, self._start + len(self._window))
        self._at += count
        return self._window[self._at - count : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        return self.take(*self.unpack("<Q")).decode(errors="replace")

    def value_type(self) -> ValueType:
        (number,) = self.unpack("<I")
        if number > max(ValueType):
            raise HeaderError(f"the GGUF has a value of unknown type {number} at byte {self.position}")
        return ValueType(number)

    def items(self, kind: ValueType, count: int) -> list[Any]:
        if kind is ValueType.STRING:
            return [self.string() for _ in range(count)]
        return list(self.unpack(f"<{count}{_CODES[kind]}"))

    def array(self, kind: ValueType) -> list[Any] | LazyArray:
        if kind is ValueType.ARRAY:
            raise HeaderError("the GGUF has an array of arrays, which llama.cpp does not read")
        (count,) = self.unpack("<Q")
        self._item_count += count
        if self._item_count > MAX_ITEMS:
            raise HeaderError(f"the GGUF's arrays claim {self._item_count} items; the limit is {MAX_ITEMS}")
        if count <= MAX_EAGER_ITEMS:
            return self.items(kind, count)
        read, start = self._read, self.position
        if kind is ValueType.STRING:
            self._skip_strings(count)
        else:
            self.take(count * struct.calcsize(_CODES[kind]))
        end = self.position
        return LazyArray(count, lambda: _Cursor(read, start, end).items(kind, count))

    def _skip_strings(self, count: int) -> None:
        while count:
            step = min(count, _RUN)
            if step == _RUN and (run := _SHORT_STRINGS.match(self._window, self._at)):
                self._at = run.end()
            else:
                for _ in range(step):
                    self.take(*self.unpack("<Q"))
            count -= step
