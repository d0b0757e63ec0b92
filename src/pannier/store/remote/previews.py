"""What the first bytes of remote files say about a model, so that one that cannot run is not downloaded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pannier.errors import InvalidRequestError, PannierError
from pannier.store import shards, verdicts
from pannier.store.create.sources import is_checkpoint
from pannier.store.header import MAX_HEADER_BYTES, Header, parse_header
from pannier.store.remote.download import Remote


def require_runnable(name: str, weights: Sequence[Remote], projectors: Sequence[Remote]) -> None:
    """`weights` are the shards of one GGUF, or whole ones of which the last counts."""
    try:
        if weights[0].read(0, min(weights[0].size, 4)) != b"GGUF":
            return
        headers = [parse_header(remote.read, remote.size) for remote in weights]
        projector = parse_header(projectors[0].read, projectors[0].size) if projectors else None
    except PannierError:  # a bad connection, perhaps: the download survives more, and verifies what it gets
        return
    verdicts.require_runnable(name, _as_one(headers), projector)


def _as_one(headers: list[Header]) -> Header:
    if not shards.is_shard(headers[0]):
        return headers[-1]
    return replace(headers[0], tensors=tuple(tensor for header in headers for tensor in header.tensors))


def hollow_checkpoint(remotes: Mapping[str, Remote], folder: Path) -> Path:
    """Fill a folder with a checkpoint's small files, and with sparse safetensors that have their true headers."""
    for file, remote in remotes.items():
        # A safetensors file starts with the length of its header.
        length = 8 + int.from_bytes(remote.read(0, 8), "little") if is_checkpoint([file]) else remote.size
        if length > min(remote.size, MAX_HEADER_BYTES):
            raise InvalidRequestError(f"{file} is damaged, or needs more than {MAX_HEADER_BYTES} bytes to be read")
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        sparse(folder / file, remote.read(0, length), remote.size)
    return folder


def sparse(path: Path, head: bytes, size: int) -> str:
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
    return str(path)
