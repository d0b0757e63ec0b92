"""The thin loop of a model that generates: plan a step, run it, apply the result."""

import time
import uuid

from pannier.engine import actions
from pannier.engine.answer import Answer
from pannier.engine.cache import PrefixCache
from pannier.engine.context import Context
from pannier.engine.drafting import draft_lengths
from pannier.engine.link import Link
from pannier.engine.outbox import Outbox
from pannier.engine.pacing import Pace
from pannier.engine.protocol import Load, Progress, Refused, Starved, Stepped, Wanted
from pannier.engine.ranking import Ids, Logits, tops
from pannier.engine.request import Request
from pannier.engine.scheduler import Chunk, Scheduler
from pannier.engine.shelf import Shelf
from pannier.engine.shelving import Shelving
from pannier.engine.vision import Vision
from pannier.engine.work import Output
from pannier.errors import RunnerError
from pannier.planner.plan import Shape

_ASK_AGAIN_S = 5.0


class Generator:
    def __init__(self, context: Context, vision: Vision | None, link: Link, load: Load) -> None:
        shape = context.shape
        self._shelf = Shelf(load.snapshots, iter(lambda: uuid.uuid4().hex, ""), load.coming)
        self._cache = PrefixCache(shape.pool_tokens, shape.slots, context.can_rewind, context.window, self._shelf)
        self._scheduler = Scheduler(self._cache, shape.batch_tokens, shape.max_outputs)
        self._shelving = Shelving(context, link, load.snapshot_bytes)
        self._context = context
        self._vision = vision
        self._link = link
        self._load = load
        self._pace = Pace()
        self._outbox = Outbox()
        self._answers: dict[int, Answer] = {}
        self._asked_at = -_ASK_AGAIN_S

    def submit(self, answer: Answer) -> None:
        self._answers[answer.request.id] = answer
        self._scheduler.add(answer.request)

    def cancel(self, request_id: int) -> None:
        if answer := self._answers.pop(request_id, None):
            self._scheduler.remove(answer.request)

    def resize(self, shape: Shape) -> None:
        self._send_held()
        self._act(self._cache.take_actions())
        self._context.resize(shape)
        self._cache.pool_tokens, self._cache.may_grow = shape.pool_tokens, True
        self._asked_at = -_ASK_AGAIN_S

    def make_do(self) -> None:
        self._cache.may_grow = False

    def deliver(self, snapshot_id: str, data: memoryview) -> None:
        self._shelving.delivery = data
        self._shelf.deliver(snapshot_id, found=bool(data))

    def forget(self, snapshot_ids: list[str]) -> None:
        for snapshot_id in snapshot_ids:
            self._shelf.forget(snapshot_id)

    def shelve_one(self) -> bool:
        """Save one idle prefix against an unload or a crash, and say whether there was one to save."""
        if self._shelf.delivered and not self._answers:  # no request wanted it after all
            self._shelf.delivered, self._shelving.delivery = None, memoryview(b"")
        found = self._cache.shelve_one()
        self._act(self._cache.take_actions())
        return found

    def step(self) -> bool:
        """Run one batch, and say whether there was one."""
        scheduler = self._scheduler
        drafts = self._drafts()
        budget = self._pace.prompt_budget(any(request.unread == 1 for request in scheduler.running))
        step = scheduler.plan(budget, drafts)
        if scheduler.waiting or not all(len(chunk.cells) == chunk.outputs for chunk in step.chunks):
            self._send_held()  # this step may be a long one, or none
        if step.actions:
            self._act(step.actions)
        if scheduler.wanted_tokens:
            self._ask_for_room()
        if step.chunks and step.chunks[0].cells[0] < 0:
            self._read_tile(step.chunks[0])
        elif step.chunks:
            self._read_text(step.chunks)
        return bool(step.chunks)

    def _drafts(self) -> dict[Request, list[int]]:
        running, shape = self._scheduler.running, self._context.shape
        size = min(shape.max_outputs, shape.batch_tokens)
        longest = size - len(running)
        if self._context.recurrent:  # sequences of unequal length would be run one after another
            longest = min(longest, shape.rollback_tokens) if len(running) == 1 else 0
        if not self._load.speculate or longest <= 0:
            return {}
        drafters = {request: self._answers[request.id].drafter for request in running}
        chances = {request: drafter.chances(longest) for request, drafter in drafters.items()}
        lengths = draft_lengths(chances, size, self._pace.answer_cost)
        return {request: drafters[request].draft(length) for request, length in lengths.items()}

    def _read_text(self, chunks: list[Chunk]) -> None:
        size = sum(len(chunk.cells) for chunk in chunks)
        if self._pace.untimed and size > self._context.shape.max_outputs:
            self._link.send(Progress(slow=True))
        started = time.perf_counter()
        rows = self._context.decode(chunks)
        seconds = time.perf_counter() - started
        if size == len(rows):
            self._pace.record_answers(size, seconds, drafted=size > len(chunks))
        else:
            self._pace.record_prompt(size, seconds)
        outputs, urgent = [], size > len(rows)  # the first and the last token of an answer are never held
        ranked = self._rank(chunks, rows)
        for chunk in chunks:
            urgent = urgent or len(chunk.request.tokens) == chunk.request.prompt_length
            if not chunk.outputs:
                self._scheduler.apply(chunk, [], ended=False)
            elif output := self._write(chunk, rows[: chunk.outputs], ranked[: chunk.outputs]):
                outputs.append((chunk.request.id, output))
            rows, ranked = rows[chunk.outputs :], ranked[chunk.outputs :]
        if self._outbox.add(outputs, seconds, urgent or any(output.ending for _, output in outputs)):
            self._link.send(Stepped(self._outbox.take()))

    def _rank(self, chunks: list[Chunk], rows: Logits) -> list[Ids]:
        """The largest logits of every row, if enough rows will be sampled from them to make that cheaper."""
        lengths = [length for each in chunks if each.outputs and (length := self._answers[each.request.id].shortlist)]
        return tops(rows, max(lengths)) if len(lengths) > 2 and 2 * len(lengths) > len(rows) else []

    def _send_held(self) -> None:
        if outputs := self._outbox.take():
            self._link.send(Stepped(outputs))

    def _write(self, chunk: Chunk, rows: Logits, ranked: list[Ids]) -> Output | None:
        request = chunk.request
        draft = chunk.cells[1:] if chunk.outputs > 1 else []
        try:
            tokens, ending = self._answers[request.id].write(rows, draft, ranked)
        except RunnerError as error:
            self._scheduler.apply(chunk, [], ended=True)
            del self._answers[request.id]
            self._send_held()
            self._link.send(Refused.of(request.id, error))
            return None
        self._scheduler.apply(chunk, [token.id for token in tokens], ended=ending is not None)
        if ending:
            del self._answers[request.id]
        return Output(tokens, ending, request.cached_tokens or 0, len(draft), max(0, len(tokens) - 1))

    def _read_tile(self, chunk: Chunk) -> None:
        assert self._vision
        self._link.send(Progress(slow=True))
        self._vision.read(self._context, chunk, self._answers[chunk.request.id].job.prompt.images)
        self._scheduler.apply(chunk, [], ended=False)
        self._link.send(Progress())

    def _ask_for_room(self) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        if not scheduler.running or now - self._asked_at > _ASK_AGAIN_S:
            self._asked_at = now
            self._link.send(Starved(scheduler.wanted_tokens, len(scheduler.waiting[0].tokens)))

    def _act(self, todo: list[actions.Action]) -> None:
        for action in todo:
            match action:
                case actions.Cut(slot, position, checkpoint):
                    self._context.cut(slot, position, checkpoint)
                case actions.Copy(source, slot):
                    self._context.copy(source, slot)
                case actions.Mark(slot, checkpoint):
                    self._context.mark(slot, checkpoint)
                case actions.Shelve():
                    self._shelving.shelve(action)
                case actions.Fetch(snapshot_id):
                    self._link.send_later([], Wanted(snapshot_id))  # behind the snapshot, if that is still on its way
                case actions.Restore():
                    self._shelving.restore(action)
        if not self._context.can_rewind:
            self._cache.limit_checkpoints(self._load.checkpoint_bytes)
