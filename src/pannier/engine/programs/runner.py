"""The runner process. It imports everything, waits to be told its model, and then works until its pipe closes."""

import gc
import os
import queue
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from pannier.engine.embed.embedder import Embedder
from pannier.engine.generate.generator import Generator
from pannier.engine.generate.inputs import Inputs
from pannier.engine.ipc import protocol
from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.work import Facts, Media
from pannier.engine.llama import loading, log
from pannier.engine.llama.context import Context
from pannier.engine.llama.draft_context import DraftContext
from pannier.engine.llama.encoder import Encoder
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.programs.preparing import UNKNOWN_SIZE, Preparations
from pannier.engine.programs.rehearsal import rehearse, rehearse_embedding
from pannier.errors import InvalidRequestError, PannierError
from pannier.lifeline import take_input


class RunnerLoop:
    """Only the main thread touches the context. The others hand it tasks."""

    def __init__(self, pipe: Pipe, load: protocol.Load) -> None:
        self._pipe = pipe
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._preparations = Preparations(pipe, partial(_die, pipe))
        self._media: dict[bytes, Media] = {}  # by digest
        with_head = load.draft is not None and load.draft.kind == "own head"
        model = loading.load_model(
            load.files, load.placement, use_mmap=load.use_mmap, with_head=with_head, progress=self._progress
        )
        self._vocabulary = Vocabulary(model)
        encoder = Encoder(model, load, self._progress) if load.files.projector else None
        self._context = Context(model, load.shape, load.threads, load.files.adapters, load.workspace_bytes)
        self._inputs = Inputs(self._vocabulary, encoder)
        self._embedder = Embedder(self._context) if loading.is_pooling(model) else None
        draft = DraftContext(load.draft, load.files, self._context) if load.draft else None
        self._generator = Generator(self._context, encoder, pipe, load, draft)
        if load.rehearse and self._embedder:
            self._progress(slow=True)
            rehearse_embedding(self._embedder)
        elif load.rehearse:
            rehearse(self._context, encoder, self._progress)
            if draft and not draft.is_head:
                rehearse(draft.context, None, self._progress)

    def run(self) -> NoReturn:
        self._report_ready()
        gc.freeze()
        wait_s: float | None = None
        while True:
            if wait_s != 0:
                with suppress(queue.Empty):
                    self._tasks.get(timeout=wait_s)()
            while not self._tasks.empty():
                self._tasks.get()()
            if self._embedder:
                wait_s = 0 if self._embed(self._embedder) else None
            else:
                wait_s = 0 if self._generator.step() else self._generator.idle()

    def receive(self, command: protocol.Command) -> None:
        """Called on a thread of its own."""
        prepare = self._preparations.start
        match command:
            case protocol.KeepMedia(media):
                self._media[media.digest] = media
            case protocol.DropMedia(digest):
                del self._media[digest]
            case protocol.Generate(request_id, job):
                prompt = replace(job.prompt, media=[self._media[each.digest] for each in job.prompt.media])
                size = max(len(prompt.tokens) + len(command.generated), UNKNOWN_SIZE if job.grammar else 0)
                prepare(request_id, partial(self._admit_job, replace(command, job=replace(job, prompt=prompt))), size)
            case protocol.Embed(request_id):
                prepare(request_id, partial(self._admit_passages, command), UNKNOWN_SIZE)
            case protocol.Tokenize(request_id, parts):
                size = sum(len(part) if isinstance(part, str) else UNKNOWN_SIZE for part in parts)
                prepare(request_id, partial(self._tokenize, command), size)
            case protocol.Detokenize(request_id, tokens):
                prepare(request_id, partial(self._detokenize, command), len(tokens))
            case _:
                if isinstance(command, protocol.Cancel):
                    self._preparations.end(command.id)
                self._tasks.put(partial(self._obey, command))

    def _obey(self, command: protocol.Command) -> None:
        generator = self._generator
        match command:
            case protocol.Cancel(request_id):
                (self._embedder or generator).cancel(request_id)
            case protocol.Delivered(snapshot_id, place):
                generator.snapshots.deliver(snapshot_id, place)
            case protocol.Kept(snapshot_id):
                generator.snapshots.kept(snapshot_id)
            case protocol.Forget(snapshot_ids):
                generator.snapshots.forget(snapshot_ids)
            case protocol.Lend(loan_bytes):
                generator.snapshots.lend(loan_bytes)
            case protocol.Resize(shape, workspace_bytes, keep_draft):
                generator.resize(shape, workspace_bytes, keep_draft=keep_draft)
                self._report_ready()
            case protocol.KeepPool():
                generator.keep_pool()
            case protocol.RefuseLonger(tokens, reason):
                generator.refuse_longer(tokens, reason)
            case protocol.Threads(count):
                (self._embedder or self._context).use_threads(count)
                if generator.draft:
                    generator.draft.context.use_threads(count)
            case protocol.Quit():
                self._quit()

    def _admit(self, request_id: int, submit: Callable[[], None]) -> None:
        def unless_cancelled() -> None:
            if self._preparations.end(request_id):
                submit()

        self._tasks.put(unless_cancelled)

    def _admit_job(self, command: protocol.Generate) -> None:
        if self._embedder:
            raise InvalidRequestError("this model only embeds; use a model that generates")
        self._admit(command.id, partial(self._generator.submit, self._inputs.decoding(command)))

    def _admit_passages(self, command: protocol.Embed) -> None:
        if not self._embedder:
            raise InvalidRequestError("this model does not embed; use an embedding model")
        passages = self._embedder.tokenize(command.passages)
        self._pipe.send(protocol.Counted(command.id, sum(len(passage.tokens) for passage in passages)))
        client, yields = command.passages.client, command.passages.yields
        self._admit(command.id, partial(self._embedder.submit, command.id, passages, client, yields))

    def _tokenize(self, command: protocol.Tokenize) -> None:
        def go_on() -> None:
            self._preparations.check(command.id)
            self._progress(slow=True)

        self._reply(protocol.Tokenized(command.id, self._inputs.prompt(command, go_on)))

    def _detokenize(self, command: protocol.Detokenize) -> None:
        self._reply(protocol.Detokenized(command.id, self._vocabulary.detokenize(command.tokens)))

    def _reply(self, reply: protocol.Reply) -> None:
        self._preparations.end(reply.id)
        self._pipe.send(reply)

    def _embed(self, embedder: Embedder) -> bool:
        if embedder.busy:
            for request_id, outcome in embedder.step():
                reply = protocol.Refused.of if isinstance(outcome, PannierError) else protocol.Embedded
                self._pipe.send(reply(request_id, outcome))  # type: ignore[arg-type]
            self._progress()
        return embedder.busy

    def _quit(self) -> NoReturn:
        self._generator.pause_all()
        while True:
            while self._generator.snapshots.handing_over:  # one at a time, so that each has the whole loan
                self._tasks.get()()
            if not self._generator.save_one():
                os._exit(0)

    def _progress(self, _fraction: float = 0.0, *, slow: bool = False) -> None:
        self._pipe.send(protocol.Progress(slow))

    def _report_ready(self) -> None:
        context, vocabulary = self._context, self._vocabulary
        bos, eos = (vocabulary.piece(token).decode(errors="replace") for token in (vocabulary.bos, vocabulary.eos))
        trained_tokens = context.model.trained_tokens
        facts = Facts(vocabulary.size, trained_tokens, context.can_rewind, bos, eos, vocabulary.infill())
        allocated = {device_id: sum(sizes) for device_id, sizes in loading.allocated(context.pointer).items()}
        if draft := self._generator.draft:
            allocated = dict(draft.allocated() + Counter(allocated))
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
    pipe = Pipe(os.fdopen(take_input(), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    commands: queue.SimpleQueue[protocol.Command] = queue.SimpleQueue()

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
