"""The runner process. It imports everything, waits to be told its model, and then works until its pipe closes."""

import gc
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn

from pannier.engine.embed.embedder import Embedder
from pannier.engine.generate.generator import Generator
from pannier.engine.generate.inputs import Inputs
from pannier.engine.ipc import protocol
from pannier.engine.ipc.pipe import Delivery, Pipe
from pannier.engine.ipc.work import Facts
from pannier.engine.llama import loading, log
from pannier.engine.llama.context import Context
from pannier.engine.llama.vision import Vision
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.programs.rehearsal import rehearse, rehearse_embedding
from pannier.errors import InvalidRequestError, PannierError

_SAVE_AFTER_S = 2.0
_SIDE_THREADS = 4
_QUICK_SIZE = 4096  # characters or tokens: less is dealt with sooner than a thread is woken


class RunnerLoop:
    """Only the main thread touches the context. The others hand it tasks."""

    def __init__(self, pipe: Pipe, load: protocol.Load) -> None:
        self._pipe = pipe
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._side = ThreadPoolExecutor(_SIDE_THREADS)
        self._preparing: set[int] = set()  # requests that are neither cancelled nor with the loop yet
        model = loading.load_model(load.files, load.placement, use_mmap=load.use_mmap, progress=self._progress)
        self._vocabulary = Vocabulary(model)
        vision = Vision(model, load, self._progress) if load.files.projector else None
        self._context = Context(model, load.shape, load.threads, load.files.adapters, load.workspace_bytes)
        self._inputs = Inputs(self._vocabulary, vision)
        self._embedder = Embedder(self._context) if loading.is_pooling(model) else None
        self._generator = Generator(self._context, vision, pipe, load)
        if load.rehearse and self._embedder:
            rehearse_embedding(self._embedder)
        elif load.rehearse:
            rehearse(self._context, vision, self._progress)

    def run(self) -> NoReturn:
        self._report_ready()
        gc.freeze()
        busy = False
        while True:
            if not busy:
                self._wait()()
            while not self._tasks.empty():
                self._tasks.get()()
            busy = self._embed(self._embedder) if self._embedder else self._generator.step()

    def receive(self, command: protocol.Command | Delivery) -> None:
        """Called on a thread of its own."""
        match command:
            case protocol.Generate(request_id, job):
                self._preparing.add(request_id)
                quick = not job.grammar and len(job.prompt.tokens) + len(command.generated) < _QUICK_SIZE
                self._prepare(request_id, partial(self._admit_answer, command), quick)
            case protocol.Embed(request_id):
                self._preparing.add(request_id)
                self._prepare(request_id, partial(self._admit_passages, command), quick=False)
            case protocol.Tokenize(request_id, parts):
                quick = len(parts) == 1 and isinstance(parts[0], str) and len(parts[0]) < _QUICK_SIZE
                self._prepare(request_id, partial(self._tokenize, command), quick)
            case protocol.Detokenize(request_id):
                self._prepare(request_id, partial(self._detokenize, command), quick=False)
            case protocol.Cancel(request_id):
                self._preparing.discard(request_id)
                self._tasks.put(partial((self._embedder or self._generator).cancel, request_id))
            case Delivery(snapshot_id, state):
                self._tasks.put(partial(self._generator.deliver, snapshot_id, state))
            case protocol.Forget(snapshot_ids):
                self._tasks.put(partial(self._generator.forget, snapshot_ids))
            case protocol.Resize():
                self._tasks.put(partial(self._resize, command))
            case protocol.Full():
                self._tasks.put(self._generator.stop_growing)
            case protocol.Threads(count):
                self._tasks.put(partial((self._embedder or self._context).use_threads, count))
            case protocol.Quit():
                self._tasks.put(self._quit)

    def _wait(self) -> Callable[[], object]:
        try:
            return self._tasks.get(timeout=_SAVE_AFTER_S)
        except queue.Empty:
            while self._tasks.empty() and self._generator.save_one():
                pass
            return self._tasks.get()

    def _prepare(self, request_id: int, work: Callable[[], None], quick: bool) -> None:
        def guarded() -> None:
            try:
                work()
            except PannierError as error:
                self._preparing.discard(request_id)
                self._pipe.send(protocol.Refused.of(request_id, error))
            except Exception as error:
                _die(self._pipe, error)

        if quick:
            guarded()
        else:
            self._side.submit(guarded)

    def _admit(self, request_id: int, submit: Callable[[], None]) -> None:
        def unless_cancelled() -> None:
            if request_id in self._preparing:
                self._preparing.discard(request_id)
                submit()

        self._tasks.put(unless_cancelled)

    def _admit_answer(self, command: protocol.Generate) -> None:
        if self._embedder:
            raise InvalidRequestError("this model only embeds; use a model that generates")
        self._admit(command.id, partial(self._generator.submit, self._inputs.answer(command)))

    def _admit_passages(self, command: protocol.Embed) -> None:
        if not self._embedder:
            raise InvalidRequestError("this model does not embed; use an embedding model")
        self._admit(command.id, partial(self._embedder.submit, command.id, self._embedder.tokenize(command.passages)))

    def _tokenize(self, command: protocol.Tokenize) -> None:
        self._pipe.send(protocol.Tokenized(command.id, self._inputs.prompt(command)))

    def _detokenize(self, command: protocol.Detokenize) -> None:
        self._pipe.send(protocol.Detokenized(command.id, self._vocabulary.detokenize(command.tokens)))

    def _embed(self, embedder: Embedder) -> bool:
        if embedder.busy:
            for request_id, outcome in embedder.step():
                reply = protocol.Refused.of if isinstance(outcome, PannierError) else protocol.Embedded
                self._pipe.send(reply(request_id, outcome))  # type: ignore[arg-type]
            self._progress()
        return embedder.busy

    def _resize(self, command: protocol.Resize) -> None:
        self._generator.resize(command.shape, command.workspace_bytes)
        self._report_ready()

    def _quit(self) -> None:
        while self._generator.save_one():
            pass
        self._pipe.flush()
        os._exit(0)

    def _progress(self, _fraction: float = 0.0) -> None:
        self._pipe.send(protocol.Progress())

    def _report_ready(self) -> None:
        context, vocabulary = self._context, self._vocabulary
        bos, eos = (vocabulary.piece(token).decode(errors="replace") for token in (vocabulary.bos, vocabulary.eos))
        trained_tokens = context.model.trained_tokens
        facts = Facts(vocabulary.size, trained_tokens, context.can_rewind, bos, eos, vocabulary.infill())
        allocated = {device_id: sum(sizes) for device_id, sizes in loading.allocated(context.pointer).items()}
        self._pipe.send(protocol.Ready(facts, allocated))


def _die(pipe: Pipe, error: BaseException) -> NoReturn:
    if isinstance(error, loading.AllocationError):
        pipe.send(protocol.Failed(str(error), out_of_memory=True, device_id=error.device_id))
    elif isinstance(error, PannierError | MemoryError):
        pipe.send(protocol.Failed(str(error) or "the host ran out of memory", isinstance(error, MemoryError)))
    else:
        traceback.print_exception(error)
    os._exit(1)


def main() -> NoReturn:
    # Whatever a library prints must not get into the messages.
    pipe = Pipe(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    commands: queue.SimpleQueue[protocol.Command | Delivery] = queue.SimpleQueue()

    def read() -> NoReturn:
        for command in pipe.commands():
            commands.put(command)
        os._exit(0)  # at once, even in the middle of a step or a load

    def dispatch(runner: RunnerLoop) -> NoReturn:
        while True:
            runner.receive(commands.get())

    sys.excepthook = lambda _kind, error, _traceback: _die(pipe, error)
    threading.excepthook = lambda failure: _die(pipe, failure.exc_value or SystemExit())
    threading.Thread(target=read, daemon=True).start()
    log.preload()
    load = commands.get()
    assert isinstance(load, protocol.Load)
    os.environ.update(load.environment)
    runner = RunnerLoop(pipe, load)
    threading.Thread(target=dispatch, args=[runner], daemon=True).start()
    runner.run()


if __name__ == "__main__":
    main()
