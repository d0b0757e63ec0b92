"""Joins the parts of a split GGUF into one file, which every version of Ollama loads."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from pannier.store import shards
from pannier.store.header import Header, ReadRange, Tensor, aligned, read_header, read_range

_CHUNK_BYTES = 8 << 20


def merge(parts: Sequence[Path], target: Path, *, consume: bool = False) -> None:
    """With `consume`, each part is deleted once it is copied, so that little more than one copy is ever on disk."""
    headers = [read_header(part) for part in parts]
    head, _ = merged_header(headers, lambda offset, length: read_range(parts[0], offset, length))
    with target.open("wb") as out:
        out.write(head)
        for part, header in zip(parts, headers, strict=True):
            with part.open("rb") as source:
                for tensor in header.tensors:
                    source.seek(header.data_offset + tensor.offset)
                    _copy(source, out, tensor.size)
                    out.write(bytes(-tensor.size % headers[0].alignment))
            if consume:
                part.unlink()


def merged_header(headers: Sequence[Header], read_first: ReadRange) -> tuple[bytes, int]:
    """The bytes that come before the tensors in the merged file, and that file's size."""
    first = shards.joined(headers)
    tensors = first.tensors
    original = read_first(0, max(field.end for field in first.fields.values()) if first.fields else 0)
    entries = [original[field.start : field.end] for field in first.fields.values()]
    pieces, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(entries)), *entries], 0
    for tensor in tensors:
        pieces.append(tensor_entry(tensor, offset))
        offset += aligned(tensor.size, first.alignment)
    head = b"".join(pieces)
    head += bytes(-len(head) % first.alignment)
    return head, len(head) + offset


def tensor_entry(tensor: Tensor, offset: int) -> bytes:
    """How a header lists a tensor whose data lies at `offset`."""
    name, rank = tensor.name.encode(), len(tensor.shape)
    return struct.pack(f"<Q{len(name)}sI{rank}QIQ", len(name), name, rank, *tensor.shape, tensor.type, offset)


def _copy(source: BinaryIO, out: BinaryIO, size: int) -> None:
    out.writelines(source.read(min(_CHUNK_BYTES, size - start)) for start in range(0, size, _CHUNK_BYTES))
