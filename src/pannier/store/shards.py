"""A GGUF that is split into shards, read as if its files lay end to end."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pannier.store.header import Header, HeaderError, read_header


def is_shard(header: Header) -> bool:
    return header.metadata.get("split.count", 0) not in (0, 1)


def of_model(paths: Sequence[Path]) -> tuple[Path, ...]:
    """Which of a manifest's model layers are its weights: all of a split GGUF, or the last of several whole ones."""
    return tuple(paths if len(paths) < 2 or is_shard(read_header(paths[0])) else paths[-1:])


def read(paths: Sequence[Path]) -> Header:
    return joined([read_header(path) for path in paths])


def joined(headers: Sequence[Header]) -> Header:
    """The header of the whole model. Its offsets run on through the files; `locate` turns one back."""
    first = headers[0]
    if len(headers) == 1 and not is_shard(first):
        return first
    tensors, start = [], -first.data_offset
    for header in headers:
        tensors += [each._replace(offset=start + header.data_offset + each.offset) for each in header.tensors]
        start += header.file_size
    _check_complete(headers, len({tensor.name for tensor in tensors}))
    return replace(
        first,
        metadata={key: value for key, value in first.metadata.items() if not key.startswith("split.")},
        fields={key: field for key, field in first.fields.items() if not key.startswith("split.")},
        tensors=tuple(tensors),
        file_size=start + first.data_offset,
    )


def locate(file_sizes: Sequence[int], position: int) -> tuple[int, int]:
    """The index of the file that holds a byte of the joined model, and the byte's position in that file."""
    for index, size in enumerate(file_sizes[:-1]):
        if position < size:
            return index, position
        position -= size
    return len(file_sizes) - 1, position


def _check_complete(headers: Sequence[Header], tensor_count: int) -> None:
    first = headers[0].metadata
    numbers = [header.metadata.get("split.no") for header in headers]
    if len(headers) != first.get("split.count") or numbers != list(range(len(headers))):
        raise HeaderError(
            f"the GGUF is split in {first.get('split.count', 1)} parts but {len(headers)} were given, or not in order; "
            "give every part, with its own name (-00001-of-...)"
        )
    if first.get("split.tensors.count", tensor_count) != tensor_count:
        raise HeaderError(
            f"the parts hold {tensor_count} tensors, not {first['split.tensors.count']}; they are of different models"
        )
