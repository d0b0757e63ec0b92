"""BERT's token types. A cross-encoder learned to see type 1 on the document, but llama.cpp gives all tokens type 0.

It does accept embeddings in place of tokens, so the document's carry the difference between the two types.
"""

from ctypes import c_char_p, c_size_t, c_uint32, c_void_p

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pannier.engine.embed.passages import Passage
from pannier.engine.llama import ggml

_find = ggml.function("llama", "_ZNK11llama_model10get_tensorEPKc", c_void_p, c_void_p, c_char_p)
_read = ggml.function("ggml-base", "ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_look_up = ggml.function(
    "llama", "_Z29llama_model_get_tok_embd_rowsPK11llama_modelPKijPf", c_uint32, c_void_p, c_void_p, c_uint32, c_void_p
)
_DTYPES = {llama_cpp.GGML_TYPE_F32: "f4", llama_cpp.GGML_TYPE_F16: "f2"}


def document_offset(model: llama_cpp.llama_model_p) -> NDArray[np.float32] | None:
    """Type 1's embedding less type 0's. None for other models, RoBERTa's kin among them, whose pairs have one type."""
    word_piece = llama_cpp.llama_vocab_type(llama_cpp.llama_model_get_vocab(model)) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
    if not word_piece or not (address := _find(model, b"token_types.weight")):
        return None
    tensor = ggml.Tensor.from_address(address)
    if tensor.ne[1] < 2 or tensor.type not in _DTYPES:
        return None
    rows = np.empty((2, tensor.ne[0]), _DTYPES[tensor.type])
    _read(address, rows.ctypes.data, 0, rows.nbytes)
    return np.asarray(np.subtract(rows[1], rows[0], dtype=np.float32))


def embed(model: llama_cpp.llama_model_p, pair: Passage, offset: NDArray[np.float32]) -> NDArray[np.float32]:
    """The embeddings of a pair's tokens, with `offset` added to the document's."""
    tokens, rows = np.array(pair.tokens, np.int32), np.empty((len(pair.tokens), len(offset)), np.float32)
    _look_up(model, tokens.ctypes.data, len(tokens), rows.ctypes.data)
    rows[pair.document_start :] += offset
    return rows
