"""How much of a step waits for Python: `python -m bench.step_share FILE.gguf [DEVICE]`.

PANNIER_DEVICE_SAMPLING applies. What Python does while a card computes is not counted.
"""

import os
import subprocess
import sys
import time

from pannier.devices.cores import thread_count
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.planner.plan import ContextShape, Files, Placement
from pannier.planner.reserves import WORKSPACE_BYTES
from pannier.settings import Settings

STEPS = 100


def report(weights, *device):
    command = [sys.executable, "-m", "bench.step_share", weights, *device]
    result = subprocess.run(command, env=PROCESS_ENVIRONMENT | os.environ, capture_output=True, text=True, check=True)
    return result.stdout.strip()


def shares(weights, device=None):
    """The real loop, with sampling, drafting and the writing of its messages, and a clock around llama.cpp's part."""
    from pannier.engine.generate.generator import Generator
    from pannier.engine.generate.inputs import Inputs
    from pannier.engine.generate.stepper import Stepper
    from pannier.engine.ipc import protocol
    from pannier.engine.ipc.pipe import Pipe
    from pannier.engine.ipc.work import Job, Prompt, Sampling
    from pannier.engine.llama import loading
    from pannier.engine.llama.context import Context
    from pannier.engine.llama.library import lib
    from pannier.engine.llama.rewriter import Rewriter
    from pannier.engine.llama.vocabulary import Vocabulary

    native = [0.0]

    def timed(function, sign=1):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            native[0] += sign * (time.perf_counter() - started)
            return result

        return call

    for name in "llama_process", "llama_get_logits", "ggml_backend_tensor_get":
        setattr(lib, name, timed(getattr(lib, name)))
    Generator._catch_up = timed(Generator._catch_up)  # between the first two
    if device:
        Stepper._shortlisted = timed(Stepper._shortlisted)  # likewise
    Rewriter.choose = timed(Rewriter.choose, -1)  # Python that llama.cpp calls
    model = loading.load_model(Files(weights), Placement(((device, 999),) if device else ()))
    vocabulary, shape = Vocabulary(model), ContextShape(4096, 32, 512, 32)
    is_ending = vocabulary.is_ending
    vocabulary.is_ending = lambda token: is_ending(token) and False  # at its real cost, but no answer ends
    device_sampling = Settings.from_env().device_sampling
    load = protocol.Load(None, None, shape, {}, 0, None, False, True, [], 0, device_sampling=device_sampling)
    inputs = Inputs(vocabulary, None)
    pipe = Pipe(None, os.fdopen(os.open(os.devnull, os.O_WRONLY), "wb"))
    generator = Generator(Context(model, shape, thread_count(), [], 0 if device else WORKSPACE_BYTES), None, pipe, load)
    for streams in 1, 16:
        for number in range(streams):
            prompt = Prompt(vocabulary.tokenize(f"Story {streams}.{number}: Once upon a time"))
            generator.submit(inputs.decoding(protocol.Generate(number, Job(prompt, Sampling(number), 4096, 4000), [])))
        for _ in range(10):
            generator.step()
        native[0], started = 0.0, time.perf_counter()
        for _ in range(STEPS):
            generator.step()
        seconds = time.perf_counter() - started
        yield f"{1 - native[0] / seconds:.1%} of {1000 * seconds / STEPS:.2f} ms with {streams}"
        for number in range(streams):
            generator.cancel(number)


if __name__ == "__main__":
    print(", ".join(shares(*sys.argv[1:])), "streams")
