"""The thin loop of a model that generates: plan a step, run it, apply the result."""

import time
import uuid

from pannier.engine.generate.acting import carry_out
from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.outbox import Outbox
from pannier.engine.generate.packer import Packer
from pannier.engine.generate.pool_needs import PoolNeeds
from pannier.engine.generate.ranking import Logits
from pannier.engine.generate.snapshot_io import SnapshotIO
from pannier.engine.generate.speculation.draft_model import DraftModel, reader_of
from pannier.engine.generate.speculation.speculator import Speculator
from pannier.engine.generate.stepper import Outputs, Stepper
from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.protocol import Load, Progress, Refused, Running, Stepped
from pannier.engine.ipc.work import Output
from pannier.engine.llama.context import Context
from pannier.engine.llama.draft_context import DraftContext, hidden_states
from pannier.engine.llama.encoder import Encoder
from pannier.engine.llama.ranker import RemoteRows
from pannier.engine.schedule.actions import Action
from pannier.engine.schedule.prefix_cache import PrefixCache
from pannier.engine.schedule.request import ScheduledRequest
from pannier.engine.schedule.scheduler import Chunk, Scheduler
from pannier.engine.schedule.snapshot_index import SnapshotIndex
from pannier.engine.schedule.step_costs import StepCosts
from pannier.errors import DoesNotFitError, PannierError, RunnerError
from pannier.planner.plan import ContextShape

_SAVE_AFTER_S = 2.0
_HEARTBEAT_S = 0.25
_FEW_ANSWERS = 4  # for more, a card is not kept waiting for n-grams: a new match is used a token later


class Generator:
    """Joins the pure scheduler to a context, and tells the server what comes of it."""

    def __init__(
        self, context: Context, encoder: Encoder | None, pipe: Pipe, load: Load, draft: DraftContext | None = None
    ) -> None:
        shape = context.shape
        index = SnapshotIndex(load.snapshots, iter(lambda: uuid.uuid4().hex, ""))
        self._cache = PrefixCache(shape.pool_tokens, shape.slots, context.can_rewind, context.window, index)
        self._scheduler = Scheduler(self._cache, shape.batch_tokens, shape.max_outputs)
        self.snapshots = SnapshotIO(context, self._cache, pipe, load.largest_snapshot_bytes)
        self._context = context
        self._encoder = encoder
        self._pipe = pipe
        self._speculates = load.speculate
        self._device_sampling = load.device_sampling
        self._stepper = Stepper(context, load.device_sampling)
        self._costs = StepCosts()
        self._packer = Packer(self._pack_some, self._costs)
        self.draft = draft
        self._speculator = Speculator(self._costs, DraftModel(reader_of(draft)) if draft else None)
        self._outbox = Outbox()
        self._decodings: dict[int, Decoding] = {}
        self._reported_running: list[int] = []
        self._pool_needs = PoolNeeds(pipe)
        self._worked_at = time.monotonic()

    def submit(self, decoding: Decoding) -> None:
        self._decodings[decoding.request.id] = decoding
        self._scheduler.add(decoding.request)

    def cancel(self, request_id: int) -> None:
        if decoding := self._decodings.get(request_id):
            self._scheduler.remove(decoding.request)
            self._forget(decoding)

    def resize(self, shape: ContextShape, workspace_bytes: int, *, keep_draft: bool = True) -> None:
        self._flush()
        self._act(self._cache.take_actions())
        if self.draft and not keep_draft:
            self.draft.free()
            self.draft = self._speculator.model = None
        if shape == self._context.shape:
            return
        head = self.draft if self.draft and self.draft.is_head else None
        if head:
            head.close()
        self._context.resize(shape, workspace_bytes, head.open if head else None)
        self._stepper = Stepper(self._context, self._device_sampling)
        if head:
            self._speculator.model = DraftModel(reader_of(head))
        self._cache.pool_tokens, self._cache.may_grow = shape.pool_tokens, True
        self._pool_needs.answered()

    def keep_pool(self) -> None:
        self._cache.may_grow = False

    def refuse_longer(self, tokens: int, reason: str) -> None:
        for request in [request for request in self._scheduler.waiting if len(request.tokens) >= tokens]:
            self._refuse(request, DoesNotFitError(reason))
        self._pool_needs.answered()

    def pause_all(self) -> None:
        """Turn the KV cache of open requests into idle prefixes, for the next runner to go on from."""
        self._flush()
        for request_id in list(self._decodings):
            self.cancel(request_id)

    def save_one(self) -> bool:
        """Save one idle prefix against an unload or a crash, and say whether there was one to save."""
        found = self._cache.save_one()
        self._act(self._cache.take_actions())
        return found

    def idle(self) -> float | None:
        """Use the time in which there is no batch. Return how long to wait for a command, if not for ever."""
        if self._decodings:  # they wait for the server, which must not take that for a stall
            self._pipe.send(Progress())
            return _HEARTBEAT_S
        if (early_s := self._worked_at + _SAVE_AFTER_S - time.monotonic()) > 0:
            return early_s
        self.snapshots.drop_delivery()
        return 0 if not self.snapshots.handing_over and (self.save_one() or self._packer.turn()) else None

    def step(self) -> bool:
        """Run one batch, and say whether there was one."""
        scheduler, planned_at = self._scheduler, time.perf_counter()
        drafts = self._drafts()
        # Batch work takes short steps too, so that an interactive request does not wait long for one to end.
        budget = self._costs.prefill_budget(any(request.is_decoding or request.yields for request in scheduler.running))
        step = scheduler.plan(budget, drafts)
        if scheduler.waiting or not all(len(chunk.cells) == chunk.outputs for chunk in step.chunks):
            self._flush()  # this step may be a long one, or none
        if (running := [request.id for request in scheduler.running]) != self._reported_running:
            self._reported_running = running
            self._pipe.send(Running(running))
        if step.actions:
            self._act(step.actions)
        self._pool_needs.note(scheduler.wanted_tokens, scheduler.required_tokens)
        if not step.chunks:
            return False
        if step.chunks[0].is_tile:
            self._run_tile(step.chunks[0])
        else:
            self._run_text(step.chunks, planned_at)
        self._worked_at = time.monotonic()
        return True

    def _drafts(self) -> dict[ScheduledRequest, list[int]]:
        running, shape = self._scheduler.running, self._context.shape
        size = min(shape.max_outputs, shape.batch_tokens)
        longest = size - len(running)
        if self._context.recurrent:  # sequences of unequal length would be run one after another
            longest = min(longest, shape.rollback_tokens) if len(running) == 1 else 0
        if not (self._speculates and longest > 0 and self._scheduler.only_decodes):
            return {}
        if self.draft and self.draft.shares_cache:  # it asks for free cells, and must not see drafts that were wrong
            if not self._cache.make_room(len(running)):
                return {}
            self._act(self._cache.take_actions())
        if len(running) <= _FEW_ANSWERS or not self._stepper.leaves_host_free:
            self._search_ngrams()
        drafts = self._speculator.drafts([self._decodings[request.id] for request in running], size, longest)
        return {request: draft for request, draft in zip(running, drafts, strict=True) if draft}

    def _run_text(self, chunks: list[Chunk], planned_at: float) -> None:
        size = sum(len(chunk.cells) for chunk in chunks)
        if self._costs.untimed and size > self._context.shape.max_outputs:
            self._pipe.send(Progress(slow=True))
        pairs = [(chunk, self._decodings[chunk.request.id]) for chunk in chunks]
        started = time.perf_counter()
        result = self._stepper.run(pairs, self._catch_up)
        ended = time.perf_counter()
        # The first and the last token of an answer are never held. The others may be sent while the next step runs.
        urgent = size > len(result.rows) or any(
            len(each.request.tokens) == each.request.prompt_length for each in chunks
        )
        outputs = self._sample_all(pairs, result)
        if size == len(result.rows):
            self._costs.record_decode(size, ended - started, drafted=size > len(chunks))
            self._speculator.stepped(len(chunks), sum(len(output.tokens) for _, output in outputs), ended - planned_at)
        else:
            self._costs.record_prefill(size, ended - started)
        self._outbox.add(outputs, ended - planned_at)
        urgent = urgent or any(output.ending for _, output in outputs)
        if urgent or (self._outbox.is_due and not self._stepper.leaves_host_free):
            self._flush()
        if size == len(result.rows):
            self._packer.decoded(ended - planned_at)

    def _pack_some(self) -> bool:
        return self._context.pack_weights() or bool(self.draft and self.draft.context.pack_weights())

    def _catch_up(self) -> None:
        """The work that can wait until a device is busy with the next step."""
        if self._outbox.is_due:
            self._flush()
        self._search_ngrams()

    def _search_ngrams(self) -> None:
        for request in self._scheduler.running:
            self._decodings[request.id].ngrams.search()

    def _sample_all(self, pairs: list[tuple[Chunk, Decoding]], result: Outputs) -> list[tuple[int, Output]]:
        rows, drawn, model = result.rows, result.drawn(), self._speculator.model
        states = hidden_states(self._context, len(rows)) if self.draft and self.draft.is_head and len(rows) else None
        outputs, first = [], 0
        for chunk, decoding in pairs:
            own = slice(first, first := first + chunk.outputs)
            if not chunk.outputs:
                self._scheduler.apply(chunk, [], ended=False)
            elif output := self._sample(chunk, decoding, rows[own], drawn[own]):
                outputs.append((chunk.request.id, output))
                if model and not output.ending:
                    tokens = [token.id for token in output.tokens]
                    model.observe(decoding, tokens, None if states is None else states[own][: len(tokens)])
        return outputs

    def _flush(self) -> None:
        """Send the tokens that were held. Anything slow, and any other word on a request, comes after this."""
        if outputs := self._outbox.take():
            self._pipe.send(Stepped(outputs, self._cache.demand()))

    def _refuse(self, request: ScheduledRequest, error: PannierError) -> None:
        self.cancel(request.id)
        self._flush()
        self._pipe.send(Refused.of(request.id, error))

    def _forget(self, decoding: Decoding) -> None:
        del self._decodings[decoding.request.id]
        if self._speculator.model:
            self._speculator.model.forget(decoding)

    def _sample(
        self, chunk: Chunk, decoding: Decoding, rows: Logits | RemoteRows, drawn: list[int | None]
    ) -> Output | None:
        request, draft = chunk.request, chunk.draft
        try:
            tokens, ending = decoding.sample(rows, draft, drawn)
        except RunnerError as error:
            self._scheduler.apply(chunk, [], ended=False)
            self._refuse(request, error)
            return None
        self._scheduler.apply(chunk, [token.id for token in tokens], ended=ending is not None)
        if ending:
            self._forget(decoding)
        return Output(tokens, ending, request.cached_tokens or 0, len(draft), max(0, len(tokens) - 1))

    def _run_tile(self, chunk: Chunk) -> None:
        assert self._encoder
        self._pipe.send(Progress(slow=True))
        self._encoder.read(self._context, chunk, self._decodings[chunk.request.id].job.prompt.media)
        self._scheduler.apply(chunk, [], ended=False)
        self._pipe.send(Progress())

    def _act(self, todo: list[Action]) -> None:
        carry_out(todo, self._context, self.snapshots)
