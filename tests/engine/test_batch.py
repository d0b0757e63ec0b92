import weakref

import numpy as np

from pannier.engine.llama.batch import Batch


def test_embeddings_outlive_the_caller_that_made_them():
    batch, rows = Batch(8), np.ones((2, 4), np.float32)
    batch.fill([([5, 6], 0, 0, 2)])
    alive = weakref.ref(rows)

    native = batch.with_embeddings(rows)
    del rows

    assert alive() is not None
    assert (native.n_tokens, bool(native.token), native.embd[:8]) == (2, False, [1] * 8)
