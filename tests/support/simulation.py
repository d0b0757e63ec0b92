"""The scheduler over a made-up model, whose memory checks every action and batch as llama.cpp does not."""

from itertools import count

from pannier.engine.ipc.work import Job, Prompt, Sampling
from pannier.engine.schedule import actions, cells
from pannier.engine.schedule.prefix_cache import PrefixCache
from pannier.engine.schedule.request import ScheduledRequest
from pannier.engine.schedule.scheduler import Scheduler
from pannier.engine.schedule.snapshot_index import SnapshotIndex


def next_token(tokens):
    return hash(tuple(tokens)) % 5


class Cell:
    def __init__(self, token, owner):
        self.token, self.owner = token, owner


class Simulation:
    def __init__(self, pool=512, slots=4, batch=64, can_rewind=True, window=0, grows=True, snapshots_kept=True):
        self.snapshots = SnapshotIndex([], map(str, count()))
        self.cache = PrefixCache(pool, slots, can_rewind, window, self.snapshots)
        self.scheduler = Scheduler(self.cache, batch, max_outputs=16)
        self.batch, self.window, self.grows, self.snapshots_kept = batch, window, grows, snapshots_kept
        self.slots = {slot: [] for slot in range(slots)}
        self.saved = {}
        self.rewindable = {}
        self.answers = {}
        self.open = set()
        self.cells_read = 0

    def add(self, tokens, answer_length=4, owner="", marks=(), context=10_000, shift_keep=None, **whose):
        job = Job(
            Prompt(list(tokens), list(marks)),
            Sampling(0),
            context,
            answer_length,
            shift_keep,
            owner=owner,
            **whose,
        )
        request = ScheduledRequest.of(len(self.answers), job)
        self.answers[request] = []
        self.open.add(request)
        self.scheduler.add(request)
        return request

    def cancel(self, request):
        self.open.remove(request)
        self.scheduler.remove(request)

    def finish(self, drafts=lambda request: []):
        for _ in range(5000):
            if not self.open:
                return
            self.step(drafts)
        raise AssertionError("some request never ends")

    def step(self, drafts=lambda request: [], budget=1000):
        step = self.scheduler.plan(budget, {request: drafts(request) for request in self.scheduler.running})
        for action in step.actions:
            self._act(action)
        assert sum(chunk.outputs for chunk in step.chunks) <= 16
        assert sum(len(chunk.cells) for chunk in step.chunks) <= self.batch or step.chunks[0].cells[0] < 0
        for chunk in step.chunks:
            self._read(chunk)
        self._check_pool()
        for chunk in step.chunks:
            self._answer(chunk)
        if self.scheduler.wanted_tokens:
            self._relieve(stuck=not step.chunks and self.scheduler.required_tokens > 0)
        return step

    def _relieve(self, stuck):
        assert self.scheduler.wanted_tokens > self.cache.pool_tokens
        self.cache.may_grow = self.grows or stuck
        if self.cache.may_grow:
            self.cache.pool_tokens = self.scheduler.wanted_tokens

    def _tokens(self, slot):
        return [cell.token for cell in self.slots[slot]]

    def _read(self, chunk):
        slot, request = chunk.sequence.slot, chunk.request
        before = self._tokens(slot)
        assert before == request.tokens[: len(before)], "a request sees tokens that are not its own"
        assert {cell.owner for cell in self.slots[slot]} <= {request.owner}
        assert chunk.position == cells.positions(before)
        assert cells.next_boundary(request.tokens, len(before)) == len(before), "a tile is split"
        self.slots[slot] = self.slots[slot] + [Cell(token, request.owner) for token in chunk.cells]
        self.cells_read += len(chunk.cells)
        self.rewindable[slot] = max(0, chunk.outputs - 1)

    def _answer(self, chunk):
        request, seen, new = chunk.request, self._tokens(chunk.sequence.slot), []
        for length in range(len(seen) - chunk.outputs + 1, len(seen) + 1):
            assert seen[:length] == request.tokens + new
            new.append(next_token(seen[:length]))
            if seen[length : length + 1] != new[-1:]:
                break
        ended = bool(new) and len(new) == request.tokens_left
        self.answers[request] += new
        self.scheduler.apply(chunk, new, ended)
        if ended:
            self.open.remove(request)

    def _act(self, action):
        match action:
            case actions.Copy(source, slot):
                assert not self.slots[slot]
                self.slots[slot] = self.slots[source]
                return  # the cut that follows settles what it takes
            case actions.Cut(slot, position, checkpoint):
                self._cut(slot, position, checkpoint)
            case actions.Mark(slot, checkpoint):
                checkpoint.state = self._tokens(slot)
            case actions.Save() if not self.snapshots_kept:
                self.snapshots.undo(action)
            case actions.Save(slot, snapshot, checkpoints):
                assert snapshot.tokens == self._tokens(slot)
                self.saved[snapshot.id] = self.slots[slot], [checkpoint.state for checkpoint in checkpoints]
            case actions.Fetch(snapshot_id):
                self.snapshots.deliver(snapshot_id, snapshot_id in self.saved)
            case actions.Restore(slot, snapshot_id, checkpoints):
                assert not self.slots[slot]
                saved, states = self.saved[snapshot_id]
                self.slots[slot] = [Cell(cell.token, cell.owner) for cell in saved]
                for checkpoint, state in zip(checkpoints, states, strict=True):
                    checkpoint.state = state
        self._check_pool()

    def _cut(self, slot, position, checkpoint):
        tokens = self._tokens(slot)
        length = len(tokens)
        while cells.positions(tokens[:length]) > position:
            length -= 1
        if checkpoint:
            assert checkpoint.state == tokens[:length]
        elif length and not self.cache.can_rewind:
            assert len(tokens) - length <= self.rewindable.pop(slot, 0), "wound back without a checkpoint"
        self.slots[slot] = self.slots[slot][:length]

    def _check_pool(self):
        assert len({cell for held in self.slots.values() for cell in held}) <= self.cache.pool_tokens
        assert sum(min(self.window, len(held)) for held in self.slots.values()) <= self.cache.pool_tokens
