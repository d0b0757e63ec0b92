"""Lists of cells. A text cell is its token id; a media cell is a negative number that names its source."""

import hashlib
from collections.abc import Sequence

# The bits of a negated media cell, lowest first: still, first, the tile (8), the media key (52).
_STILL = 1  # under multi-axis positions, an image has more cells than it takes positions
_FIRST = 2
MAX_TILES = 256
_STRIDE = 256


def is_media(cell: int) -> bool:
    return cell < 0


def text_only(cells: Sequence[int]) -> list[int]:
    return [cell for cell in cells if cell >= 0]


def tile_cells(key: int, tile: int, cell_count: int, position_count: int) -> list[int]:
    """The cells of one tile: the part of an image or a clip that is encoded, and prefilled, in one piece."""
    name = (key * MAX_TILES + tile) << 2
    return [-(name | _FIRST)] + [-name] * (position_count - 1) + [-(name | _STILL)] * (cell_count - position_count)


def media_key(digest: bytes, variant: int) -> int:
    """Names one image at one detail, or one segment of a clip."""
    return int.from_bytes(hashlib.sha256(b"%d," % variant + digest).digest()[:7]) >> 4 or 1


def tile_of(cell: int) -> tuple[int, int]:
    """The media key and the tile that a media cell belongs to."""
    return divmod(-cell >> 2, MAX_TILES)


def next_boundary(cells: Sequence[int], index: int) -> int:
    """The first index from this one on that is not inside a tile."""
    while index < len(cells) and is_media(cells[index]) and not -cells[index] & _FIRST:
        index += 1
    return index


def positions(cells: Sequence[int]) -> int:
    """How many positions these cells take."""
    return len(cells) - sum(-cell & _STILL for cell in cells if is_media(cell))


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    """The length of the common prefix."""
    end = min(len(left), len(right))
    start = 0
    while start + _STRIDE <= end and left[start : start + _STRIDE] == right[start : start + _STRIDE]:
        start += _STRIDE
    while start < end and left[start] == right[start]:
        start += 1
    return start
