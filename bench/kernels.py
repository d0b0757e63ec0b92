"""Pannier's CPU kernels beside ggml's, in one process: the time of a step, or how far each is from the model in F32."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np

from bench import models
from bench.texts import Texts
from pannier.devices.cores import thread_count
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.planner.plan import ContextShape, Files, Placement
from pannier.planner.reserves import WORKSPACE_BYTES

BATCH = 512
_SCORED_TOKENS, _TEXTS = 96, 48


def opened(stack, path, shape, threads, *, kernels):
    os.environ["PANNIER_KERNELS"] = str(int(kernels))
    model = stack.enter_context(closing(loading.load_model(Files(str(path)), Placement())))
    return stack.enter_context(closing(Context(model, shape, threads, [], WORKSPACE_BYTES)))


def steps(stack, options):
    """Both take turns at each size of batch, on the same KV cache."""
    shape = ContextShape(options.depth + 2 * BATCH, 1, BATCH, 16, options.cache_type)
    ours, theirs = (opened(stack, models.path(options.model), shape, options.threads, kernels=on) for on in (1, 0))
    rng = np.random.default_rng(0)

    def read(context, count, position):
        tokens, started = rng.integers(256, size=count).tolist(), time.perf_counter()
        context.logits([(tokens, position, 0, count if count <= shape.max_outputs else 1)])
        return time.perf_counter() - started

    for position in range(0, options.depth, BATCH):
        read(ours, min(BATCH, options.depth - position), position)
    state = bytes(ours.save(0))

    def step(context, count):
        seconds = read(context, count, options.depth)
        context.cut(0, options.depth) if context.can_rewind else context.load(0, state)
        return seconds

    theirs.load(0, state)
    while not options.unpacked and ours.pack_weights():
        pass
    print("| Tokens in the step | Pannier, ms | ggml's time over that |\n|---|---|---|")
    for count in options.tokens:
        rounds = [(step(ours, count), step(theirs, count)) for _ in range(1 + max(2, int(16 / count**0.5)))][1:]
        print(f"| {count} | {1000 * median(a for a, _ in rounds):.1f} | {median(b / a for a, b in rounds):.2f} |")


def divergence(stack, options):
    """Mean KL divergence on prose and code, from ggml's run of the unquantised weights in F32."""
    shape = ContextShape(BATCH, 1, BATCH, _SCORED_TOKENS)
    exact = models.requantized(models.smollm2(options.model, "F16"), options.scratch / "f32.gguf", "ALL_F32")
    reference = opened(stack, exact, shape, options.threads, kernels=False)
    ours, theirs = (opened(stack, models.path(options.model), shape, options.threads, kernels=on) for on in (1, 0))
    texts, found = Texts("divergence"), []
    for index in range(_TEXTS):
        text = texts.renaming() if index % 2 else texts.document(2 * _SCORED_TOKENS)
        # Attention rests on the first token, so texts that began alike would share one error.
        tokens = Vocabulary(reference.model).tokenize(text)[index : index + _SCORED_TOKENS]
        truth, *others = (_log_probabilities(each, tokens) for each in (reference, ours, theirs))
        found.append([(np.exp(truth) * (truth - each)).sum(-1) for each in others])
    mine, ggml = np.concatenate(found, axis=1)
    gaps = [(ours - theirs).mean() for ours, theirs in found]  # by text, since a text's tokens err together
    error = np.std(gaps, ddof=1) / len(gaps) ** 0.5
    print(f"Pannier {mine.mean():.5f}, ggml {ggml.mean():.5f}, over {len(mine)} tokens; standard error {error:.5f}")


def _log_probabilities(context, tokens):
    context.cut(0, 0)
    logits = context.logits([(tokens, 0, 0, len(tokens))]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("check", choices=("steps", "divergence"))
    parser.add_argument("model", choices=models.NAMES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 8, 16, 256])
    parser.add_argument("--depth", type=int, default=64, help="tokens in the KV cache before each step")
    parser.add_argument("--cache-type", default="f16")
    parser.add_argument("--unpacked", action="store_true", help="leave the weights as the file has them")
    parser.add_argument("--threads", type=int, default=thread_count())
    options = parser.parse_args()
    if not PROCESS_ENVIRONMENT.items() <= os.environ.items():  # which libraries read as a process starts
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | PROCESS_ENVIRONMENT))
    with ExitStack() as stack:
        options.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        {"steps": steps, "divergence": divergence}[options.check](stack, options)


if __name__ == "__main__":
    main()
