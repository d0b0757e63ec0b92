"""Checks the sampler that has a device find the largest logits. It leans on how llama.cpp builds its graphs."""

from contextlib import closing

import numpy as np

from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.ranker import CANDIDATES, Ranker
from pannier.engine.llama.self_test.toys import SHAPE, TOKENS, Toys, require
from pannier.planner.plan import Placement


def check(toys: Toys) -> None:
    with (
        closing(loading.load_model(toys.llama(), Placement())) as model,
        closing(Context(model, SHAPE, 1, (), 0)) as context,
    ):
        ranker = Ranker(context)
        for position in 0, 5:  # the second batch reuses the graph
            context.process([(TOKENS[position : position + 5], position, 0, 3), (TOKENS[:5], position, 1, 1)])
            rows, largest = ranker.outputs()
            require(largest, "its samplers do not get the logits of the whole batch")
            assert largest
            for index, (ids, scores) in enumerate(zip(*largest, strict=True)):
                logits = rows[index]
                is_right = (logits[ids] == scores).all() and (np.sort(scores) == np.sort(logits)[-CANDIDATES:]).all()
                require(is_right, "the largest logits that its graph finds are wrong")
