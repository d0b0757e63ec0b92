"""Reading a node of ggml's as the arguments of a kernel. A node in any form that no kernel takes gives None."""

import math
from typing import NamedTuple

import numpy as np

from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import F16, F32, Tensor
from pannier.engine.llama.library import ffi, lib, text
from pannier.engine.llama.names import operation_named, type_name
from pannier.kernels import row_jobs
from pannier.kernels.attention import Heads
from pannier.kernels.attention_jobs import Cache, Layer, Queries
from pannier.kernels.product_jobs import Batch, Matrix, Rows
from pannier.kernels.row_jobs import Division, RowOperation, Spacing
from pannier.kernels.row_operations import OPERATIONS, STEP, TO_HALVES
from pannier.kernels.tiling import Tiles
from pannier.kernels.weights import WEIGHT_TYPES, WeightType

BY_ROWS = "ADD", "MUL", "NORM", "RMS_NORM", "UNARY", "GLU", "CPY"  # ggml's operations that may be row operations


class Product(NamedTuple):
    kind: WeightType
    matrix: Matrix
    batch: Batch
    outputs: Rows


class Sight(NamedTuple):
    """What a kind of layer sees. Sliding windows, for one, have a mask of their own."""

    mask: Tensor  # both may be null
    rows: Tensor
    tokens: int  # of a slice
    slices: int
    cells: int  # of the whole cache

    def new_tiles(self) -> Tiles:
        cells = min(self.cells, self.slices * self.rows.ne[0]) if self.rows else self.cells
        tiles = Tiles(self.slices * self.tokens, cells)
        if not self.mask:
            tiles.show_all(self.cells)
        return tiles

    def update(self, tiles: Tiles) -> bool:
        """From the inputs that the graph has now. False if tiles cannot express them."""
        if not self.mask:
            return True
        mask = _input_behind(self.mask)
        rows = graphs.contents(self.rows, np.int32)[0, 0] if self.rows else np.arange(self.cells)[None]
        return tiles.show(rows, graphs.contents(mask, np.half if mask.type == F16 else np.single)[:, 0, : self.tokens])


def product(node: Tensor) -> Product | None:
    """Of weights and a batch. With experts, the third source says which of them each token takes."""
    weights, inputs, choices = ffi.unpack(node.src, 3)
    kind = WEIGHT_TYPES.get(type_name(weights.type))
    (width, rows, experts, more), (_, row_bytes, expert_bytes, _) = weights.ne, weights.nb
    (_, first, second, third), (item_bytes, first_bytes, second_bytes, _) = inputs.ne, inputs.nb
    has_hint, is_repacked = node.op_params[1], weights.buffer and not lib.ggml_backend_buffer_is_host(weights.buffer)
    if not kind or has_hint or is_repacked or (inputs.type, item_bytes, node.type, more) != (F32, 4, F32, 1):
        return None
    matrix = Matrix(weights.data, width, rows, row_bytes, experts, expert_bytes)
    if node.op == operation_named("MUL_MAT_ID"):
        used = choices.ne[0]
        by_token = Rows(inputs.data, second_bytes, first_bytes if first > 1 else 0)
        batch = Batch(by_token, second, Rows(choices.data, choices.nb[1]), used)
        found = Product(kind, matrix, batch, Rows(node.data, node.nb[2], node.nb[1]))
        return found if first in (1, used) and choices.nb[0] == 4 else None
    batch = Batch(Rows(inputs.data, first_bytes), first * second * third)
    found = Product(kind, matrix, batch, Rows(node.data, node.nb[1]))
    return found if _is_even(inputs) and experts == 1 and not choices else None


def attention(node: Tensor) -> tuple[Layer, Sight] | None:
    """Biases by distance, and masks that the graph computes or that differ by head, are left to ggml."""
    scale, bias, cap = ffi.unpack(ffi.cast("float *", node.op_params), 3)
    queries, keys, values, mask, sinks, rows = ffi.unpack(node.src, 6)
    (_, tokens, heads, slices), (key_width, cells, kv_heads, streams) = queries.ne, keys.ne
    if bias or (queries.type, node.type, streams) != (F32, F32, 1) or list(values.ne)[1:] != [cells, kv_heads, 1]:
        return None
    if mask and not (_input_behind(mask) and (mask.ne[2], mask.ne[3]) == (1, slices)):
        return None
    if not (mask and rows.op == lib.GGML_OP_NONE if rows else slices == 1):
        return None
    layer = Layer(
        Heads(type_name(keys.type), key_width, type_name(values.type), values.ne[0], capped=bool(cap)),
        Queries(queries.data, queries.nb[1], queries.nb[2], queries.nb[3], tokens),
        Cache(keys.data, keys.nb[1], keys.nb[2]),
        Cache(values.data, values.nb[1], values.nb[2]),
        *(sinks.data if sinks else 0, node.data, slices * tokens, kv_heads, heads // kv_heads, scale, cap),
    )
    return layer, Sight(mask, rows, tokens, slices, cells)


def row_operation(node: Tensor, threads: int) -> RowOperation | None:
    """A second operand has the first one's shape, or is one row that serves all."""
    name, first, second = text(lib.ggml_op_desc(node)), node.src[0], node.src[1]
    width, *counts = shape = list(node.ne)
    if name not in OPERATIONS or width % STEP:
        return None
    if name == TO_HALVES:
        return _to_halves(node, first) if list(first.ne) == shape else None
    division = row_jobs.divide(math.prod(counts), width, threads)
    firsts, seconds, outputs = (_spacing(each, shape, division) for each in (first, second or first, node))
    if not (firsts and seconds and outputs):
        return None
    return RowOperation(name, width, division, firsts, seconds, outputs, node.op_params[0])


def _spacing(tensor: Tensor, shape: list[int], division: Division) -> Spacing | None:
    width = shape[0]
    if tensor.type != F32 or tensor.nb[0] != 4:
        return None
    if (own := list(tensor.ne)) == [width, 1, 1, 1]:
        return row_jobs.evenly(0, width, division)
    return row_jobs.evenly(tensor.nb[1], width, division) if own == shape and _is_even(tensor) else None


def _to_halves(node: Tensor, source: Tensor) -> RowOperation | None:
    """Keys and values come with their axes exchanged, so an item is a head. The second source is the node itself."""
    width, rows, items, more = node.ne
    if (source.type, source.nb[0], node.type, node.nb[0], more) != (F32, 4, F16, 2, 1) or items == 1:
        return None
    first, outputs = (Spacing(each.nb[1], each.nb[2], lib.ggml_nbytes(each)) for each in (source, node))
    return RowOperation(TO_HALVES, width, Division(rows * items, rows), first, outputs, outputs)


def _is_even(tensor: Tensor) -> bool:
    """Whether all its rows are equally far apart."""
    (_, first, second, third), (_, first_bytes, second_bytes, third_bytes) = tensor.ne, tensor.nb
    return bool(
        (second == 1 or second_bytes == first * first_bytes)
        and (third == 1 or third_bytes == first * second * first_bytes)
    )


def _input_behind(mask: Tensor) -> Tensor:
    """The mask itself, or the input that it is only a conversion of. Null if it is not known before the graph runs."""
    if mask.op == operation_named("CPY") and mask.src[0].type == F32 and list(mask.src[0].ne) == list(mask.ne):
        mask = mask.src[0]
    return mask if mask.op == lib.GGML_OP_NONE else ffi.NULL
