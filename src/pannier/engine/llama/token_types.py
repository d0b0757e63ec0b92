"""BERT's token types. A cross-encoder learned to see type 1 on the document, but llama.cpp gives all tokens type 0.

It does accept embeddings in place of tokens, so the document's carry the difference between the two types.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pannier.engine.llama import tensor_files
from pannier.engine.llama.model import Model
from pannier.engine.llama.tensor_files import Matrix


class TokenTypes(NamedTuple):
    embeddings: Matrix
    document_offset: NDArray[np.float32]  # type 1's embedding less type 0's

    def embed(self, tokens: list[int], document_start: int) -> NDArray[np.float32]:
        rows = self.embeddings.rows(tokens)
        rows[document_start:] += self.document_offset
        return rows


def read(model: Model) -> TokenTypes | None:
    """None if the model has fewer than two types."""
    tensors = tensor_files.index(model.files)
    if "token_types.weight" not in tensors or len(types := Matrix(tensors["token_types.weight"], model.width)) < 2:
        return None
    query, document = types.rows([0, 1])
    return TokenTypes(Matrix(tensors["token_embd.weight"], model.width), document - query)
