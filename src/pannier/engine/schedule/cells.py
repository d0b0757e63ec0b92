"""Lists of cells. A text cell is its token id; an image cell is a negative number that names the image."""

from collections.abc import Sequence

# The bits of a negated image cell, lowest first: still, first, the tile (8), the image's digest (52).
_STILL = 1  # under multi-axis positions, an image has more cells than it takes positions
_FIRST = 2
MAX_TILES = 256
_STRIDE = 256


def is_image(cell: int) -> bool:
    return cell < 0


def text_only(cells: Sequence[int]) -> list[int]:
    return [cell for cell in cells if cell >= 0]


def tile_cells(digest: bytes, tile: int, cell_count: int, position_count: int) -> list[int]:
    """The cells of one tile: the part of an image that is encoded, and prefilled, in one piece."""
    name = (image_key(digest) * MAX_TILES + tile) << 2
    return [-(name | _FIRST)] + [-name] * (position_count - 1) + [-(name | _STILL)] * (cell_count - position_count)


def image_key(digest: bytes) -> int:
    return int.from_bytes(digest[:7]) >> 4 or 1


def tile_of(cell: int) -> tuple[int, int]:
    """The image key and the tile that an image cell belongs to."""
    return divmod(-cell >> 2, MAX_TILES)


def next_boundary(cells: Sequence[int], index: int) -> int:
    """The first index from this one on that is not inside a tile."""
    while index < len(cells) and is_image(cells[index]) and not -cells[index] & _FIRST:
        index += 1
    return index


def positions(cells: Sequence[int]) -> int:
    """How many positions these cells take."""
    return len(cells) - sum(-cell & _STILL for cell in cells if is_image(cell))


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    """The length of the common prefix."""
    end = min(len(left), len(right))
    start = 0
    while start + _STRIDE <= end and left[start : start + _STRIDE] == right[start : start + _STRIDE]:
        start += _STRIDE
    while start < end and left[start] == right[start]:
        start += 1
    return start
