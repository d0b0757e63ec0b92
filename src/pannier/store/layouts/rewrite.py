"""A GGUF that is yet to be written, described as changes to another. Describing it reads no tensor data."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pannier.store.ggml import TENSOR_TYPES
from pannier.store.header import Field, Header, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

F32 = 0
ENCODER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")

Value = bool | int | float | str | bytes | list[Any]


@dataclass(frozen=True, slots=True)
class Piece:
    """A tensor of the new file: the bytes of `sources` one after another, or what `rework` makes of them."""

    type: int
    shape: tuple[int, ...]  # fastest dimension first
    sources: tuple[Tensor, ...]
    rework: Callable[[list[bytes]], bytes] | None = None

    @property
    def size(self) -> int:
        kind = TENSOR_TYPES[self.type]
        return math.prod(self.shape) // kind.block_elements * kind.block_bytes


@dataclass(slots=True)
class Rewrite:
    source: Header
    architecture: str
    keys: dict[str, Field | Value] = field(default_factory=dict)  # a Field is copied from the source byte for byte
    tensors: dict[str, Piece] = field(default_factory=dict)

    @classmethod
    def of_text(cls, source: Header, architecture: str | None = None) -> Rewrite:
        """Everything but the encoders of images and audio, perhaps under another architecture's name."""
        rewrite = cls(source, architecture or source.architecture)
        rewrite.keys = dict(source.fields)
        rewrite.tensors = {t.name: whole(t) for t in source.tensors if not t.name.startswith(ENCODER_PREFIXES)}
        if architecture:
            rewrite.keys["general.architecture"] = architecture
            for key in [key for key in rewrite.keys if key.startswith(f"{source.architecture}.")]:
                rewrite.keys[architecture + key.removeprefix(source.architecture)] = rewrite.keys.pop(key)
        return rewrite

    @classmethod
    def of_encoders(cls, source: Header) -> Rewrite:
        tensors = {t.name: whole(t) for t in source.tensors if t.name.startswith(ENCODER_PREFIXES)}
        return cls(source, "clip", {"general.architecture": "clip"}, tensors)

    def set(self, values: Mapping[str, Value]) -> None:
        """Keys are relative to the architecture, here and in `default`."""
        self.keys |= {f"{self.architecture}.{key}": value for key, value in values.items()}

    def default(self, values: Mapping[str, Value | None]) -> None:
        for key, value in values.items():
            if value is not None:
                self.keys.setdefault(f"{self.architecture}.{key}", value)

    def rename(self, patterns: Mapping[str, str]) -> None:
        """Rewrite tensor names by regular expressions, in order."""
        for pattern, replacement in patterns.items():
            self.tensors = {re.sub(pattern, replacement, name): piece for name, piece in self.tensors.items()}


def whole(tensor: Tensor) -> Piece:
    return Piece(tensor.type, tensor.shape, (tensor,))


def first_rows(tensor: Tensor, count: int) -> Piece:
    return whole(tensor._replace(shape=(tensor.shape[0], count), size=tensor.size // tensor.shape[1] * count))


def row(tensor: Tensor, index: int) -> Piece:
    size = tensor.size // tensor.shape[1]
    return whole(tensor._replace(shape=tensor.shape[:1], offset=tensor.offset + index * size, size=size))


def joined(pieces: list[Piece]) -> Piece:
    """Untouched tensors, stacked along their slowest dimension."""
    shape = (*pieces[0].shape[:-1], sum(piece.shape[-1] for piece in pieces))
    result = Piece(pieces[0].type, shape, tuple(source for piece in pieces for source in piece.sources))
    return result if len({piece.type for piece in pieces}) == 1 else widened(result)


def widened(piece: Piece, select: Callable[[NDArray[Any]], NDArray[Any]] = lambda values: values) -> Piece:
    """An untouched tensor in F32. `select` is given the flat values and returns those of `piece.shape`."""

    def rework(data: list[bytes]) -> bytes:
        import gguf
        import numpy as np

        kinds = [gguf.GGMLQuantizationType(source.type) for source in piece.sources]
        parts = [gguf.dequantize(np.frombuffer(raw, np.uint8), kind) for raw, kind in zip(data, kinds, strict=True)]
        return select(np.concatenate(parts)).tobytes()

    return replace(piece, type=F32, rework=rework)


def interleaved(piece: Piece, heads: int) -> Piece:
    """Shuffle together the two halves of each head's rows, for a rotation of neighbours in place of halves."""
    rows = piece.shape[1]
    half, size = rows // heads // 2, piece.size // rows
    order = [(2 * head + side) * half + n for head in range(heads) for n in range(half) for side in (0, 1)]
    return replace(piece, rework=lambda data: b"".join(data[0][n * size : (n + 1) * size] for n in order))
