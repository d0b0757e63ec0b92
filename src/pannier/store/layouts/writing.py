"""Writes a rewrite, streaming from the source, so that a file system that can share blocks between files does."""

import os
import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pannier.store import shards
from pannier.store.ggml import ValueType
from pannier.store.header import Field, ReadRange, Tensor, aligned
from pannier.store.layouts.rewrite import Rewrite, Value
from pannier.store.merging import tensor_entry

BLOCK_BYTES = 4096
_CHUNK_BYTES = 8 << 20
_PADDING = "pannier.padding"
_SCALARS = {bool: (ValueType.BOOL, "?"), int: (ValueType.UINT32, "I"), float: (ValueType.FLOAT32, "f")}
_ITEMS = _SCALARS | {int: (ValueType.INT32, "i")}


def encode(rewrite: Rewrite, read: ReadRange) -> tuple[bytes, int]:
    """The bytes that come before the tensors, and the size of the whole file. `read` gives the source's header.

    Blocks can be shared only where data lies at the same place within a block in both files. Tensors must follow
    each other without gaps, so the header is padded to suit as many of their bytes as one shift can.
    """
    source = rewrite.source
    original = read(0, source.data_offset)
    keys = {"general.alignment": source.alignment, **rewrite.keys}
    entries = [_string(key) + _stored(value, original) for key, value in keys.items() if key != _PADDING]
    infos, offset, shifts = [], 0, Counter({0: 0})
    for name, piece in rewrite.tensors.items():
        infos.append(tensor_entry(Tensor(name, piece.type, piece.shape, offset, piece.size), offset))
        if not piece.rework:
            shifts[(source.data_offset + piece.sources[0].offset - offset) % BLOCK_BYTES] += piece.size
        offset += aligned(piece.size, source.alignment)

    def head(padding: int) -> bytes:
        counts = struct.pack("<IQQ", 3, len(infos), len(entries) + 1)
        return b"".join([b"GGUF", counts, *entries, _string(_PADDING), _encoded(" " * padding), *infos])

    padded = head((shifts.most_common(1)[0][0] - len(head(0))) % BLOCK_BYTES)
    padded += bytes(-len(padded) % source.alignment)
    return padded, len(padded) + offset


def write(rewrite: Rewrite, head: bytes, source_paths: Sequence[Path], target: Path) -> None:
    """The source is one file, or the shards of a split one."""
    sizes = [path.stat().st_size for path in source_paths]

    def opened(tensor: Tensor) -> BinaryIO:
        index, start = shards.locate(sizes, rewrite.source.data_offset + tensor.offset)
        file = source_paths[index].open("rb")
        file.seek(start)
        return file

    def read(tensor: Tensor) -> bytes:
        with opened(tensor) as source:
            return source.read(tensor.size)

    with target.open("wb") as out:
        out.write(head)
        for piece in rewrite.tensors.values():
            if piece.rework:
                out.write(piece.rework([read(part) for part in piece.sources]))
            else:
                for part in piece.sources:
                    with opened(part) as source:
                        _copy(source, source.tell(), part.size, out)
            out.write(bytes(-piece.size % rewrite.source.alignment))


def _copy(source: BinaryIO, start: int, size: int, out: BinaryIO) -> None:
    """Leave to the kernel all that it will take, from the first block boundary on."""
    done = out.write(_read(source, start, min(size, -start % BLOCK_BYTES)))
    if hasattr(os, "copy_file_range"):
        out.flush()
        base = out.tell() - done
        with suppress(OSError):  # as between two file systems; a real fault comes up again below
            while done < size and (
                count := os.copy_file_range(source.fileno(), out.fileno(), size - done, start + done, base + done)
            ):
                done += count
        out.seek(base + done)
    out.writelines(_read(source, start + at, min(_CHUNK_BYTES, size - at)) for at in range(done, size, _CHUNK_BYTES))


def _read(source: BinaryIO, start: int, size: int) -> bytes:
    source.seek(start)
    return source.read(size)


def _stored(value: Field | Value, original: bytes) -> bytes:
    if not isinstance(value, Field):
        return _encoded(value)
    (key_bytes,) = struct.unpack_from("<Q", original, value.start)
    return original[value.start + 8 + key_bytes : value.end]


def _encoded(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", ValueType.STRING) + _string(value)
    if isinstance(value, bytes):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.UINT8, len(value)) + value
    if not isinstance(value, list):
        kind, code = _SCALARS[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    if isinstance(value[0], str):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.STRING, len(value)) + b"".join(map(_string, value))
    kind, code = _ITEMS[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", ValueType.ARRAY, kind, len(value), *value)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
