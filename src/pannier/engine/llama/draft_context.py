"""Loads a model's draft, which is a smaller model or an MTP head, and runs its batches."""

from collections import Counter

import numpy as np

from pannier.engine.llama import loading
from pannier.engine.llama.batch import Rows
from pannier.engine.llama.context import Context
from pannier.engine.llama.library import ffi, lib
from pannier.errors import RunnerError
from pannier.planner.plan import Draft, Files


class DraftContext:
    """A draft's weights and context. A head's context has to be closed whenever its target's is."""

    def __init__(self, draft: Draft, files: Files, target: Context, *, dry: bool = False) -> None:
        """`files` are the target's, which was loaded with its own head if that is the draft."""
        assert files.draft
        self.plan, self._target = draft, target
        self.is_head = draft.kind != "model"
        self.model = target.model
        if own := files.draft.files:
            self.model = loading.load_model(own, draft.placement, dry=dry, with_head=self.is_head)
        if self.is_head and self.model.output_width != target.model.output_width:
            raise RunnerError("it is the head of another model")
        self.open()

    def open(self) -> None:
        """The target's KV cache has to be empty: a head that shares it clears it."""
        target = self._target
        head_of = target.pointer if self.is_head else None
        self.context = Context(self.model, self.plan.shape, target.threads, (), target.workspace_bytes, head_of)
        self.shares_cache = bool(lib.llama_get_ctx_other(self.context.pointer))
        if self.is_head:
            for context in target, self.context:
                lib.llama_set_embeddings_nextn(context.pointer, True, True)  # for the rows that have logits

    def close(self) -> None:
        if self.is_head:
            lib.llama_set_embeddings_nextn(self._target.pointer, False, True)
        self.context.close()

    def free(self) -> None:
        self.close()
        if self.model is not self._target.model:
            self.model.close()

    def allocated(self) -> Counter[str]:
        """Bytes by device id. Weights that are part of the target's count as the target's."""
        first = int(self.model is self._target.model)
        return Counter({key: sum(sizes[first:]) for key, sizes in loading.allocated(self.context.pointer).items()})


def hidden_states(context: Context, rows: int) -> Rows:
    """What a head takes with the token that follows each output of the latest batch. They last until the next."""
    width = context.model.output_width
    data = ffi.buffer(lib.llama_get_embeddings_nextn(context.pointer), 4 * rows * width)
    return np.frombuffer(data, np.float32).reshape(rows, width)
