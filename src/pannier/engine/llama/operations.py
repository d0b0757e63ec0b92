"""Reading a node of ggml's as the arguments of a kernel. A node in any form that no kernel takes gives None."""

from typing import NamedTuple

import numpy as np

from pannier.engine.llama import graphs
from pannier.engine.llama.graphs import F16, F32, Tensor
from pannier.engine.llama.library import ffi, lib, text
from pannier.engine.llama.names import operation_named, type_name
from pannier.kernels import gelu
from pannier.kernels.attention import Heads
from pannier.kernels.attention_jobs import Cache, Layer, Queries
from pannier.kernels.product_jobs import Batch, Matrix, Rows
from pannier.kernels.tiling import Tiles
from pannier.kernels.weights import WEIGHT_TYPES, WeightType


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
    (_, first, second, third), (item_bytes, first_bytes, second_bytes, third_bytes) = inputs.ne, inputs.nb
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
    evenly_spaced = (second == 1 or second_bytes == first * first_bytes) and (
        third == 1 or third_bytes == first * second * first_bytes
    )
    batch = Batch(Rows(inputs.data, first_bytes), first * second * third)
    found = Product(kind, matrix, batch, Rows(node.data, node.nb[1]))
    return found if evenly_spaced and experts == 1 and not choices else None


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


def activation(node: Tensor) -> gelu.Arguments[int] | None:
    inputs = node.src[0]
    if text(lib.ggml_op_desc(node)) != gelu.GELU or (inputs.type, node.type) != (F32, F32):
        return None
    is_dense = lib.ggml_is_contiguous(inputs) and lib.ggml_is_contiguous(node)
    return gelu.Arguments(inputs.data, node.data, lib.ggml_nbytes(node)) if is_dense else None


def _input_behind(mask: Tensor) -> Tensor:
    """The mask itself, or the input that it is only a conversion of. Null if it is not known before the graph runs."""
    if mask.op == operation_named("CPY") and mask.src[0].type == F32 and list(mask.src[0].ne) == list(mask.ne):
        mask = mask.src[0]
    return mask if mask.op == lib.GGML_OP_NONE else ffi.NULL
