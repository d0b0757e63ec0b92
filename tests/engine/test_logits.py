"""Whatever the cache has been through, the logits are those of a fresh run of the same tokens."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from pannier.engine.generate.generator import Generator
from pannier.engine.generate.inputs import Inputs
from pannier.engine.ipc import protocol, shared_memory
from pannier.engine.ipc.work import Job, Prompt, Sampling
from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.engine.programs.rehearsal import rehearse
from pannier.planner.plan import ContextShape, Files, Placement
from tests.support import tiny
from tests.support.logits import Direct

# Of the logits' standard deviation. Batches of other shapes round otherwise; a wrong cache is off by ten times this.
TOLERANCE = 0.05


def text(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(32, 127) for _ in range(length)]


class Engine:
    """The real loop and context. It stands in for the server too, and keeps the logits of every token it accepts."""

    def __init__(self, path, shape, snapshots=None):
        self.path, self.snapshots = path, {} if snapshots is None else snapshots
        self.model = loading.load_model(Files(str(path)), Placement())
        self.context = Context(self.model, shape, 1, [], 64 << 20)
        snapshots = [snapshot for snapshot, _ in self.snapshots.values()]
        load = protocol.Load(None, None, shape, {}, 1, None, False, True, snapshots, 1 << 30)
        self.generator = Generator(self.context, None, self, load)
        self.generator.snapshots.lend(1 << 30)
        self.seen, self.outputs, self.messages, self.served = [], {}, [], 0

    def close(self):
        self.context.close()
        self.model.close()

    def send(self, message):
        self.messages.append(message)
        for request_id, output in getattr(message, "outputs", []):
            self.outputs[request_id].append(output)

    def step(self):
        self.generator.step()
        self.serve()

    def serve(self):
        for message in self.messages[self.served :]:
            self.served += 1
            if isinstance(message, protocol.Saved):
                self.snapshots[message.snapshot.id] = message.snapshot, shared_memory.attach(message.address)
                self.generator.snapshots.kept(message.snapshot.id)
            elif isinstance(message, protocol.Wanted):
                self.generator.snapshots.deliver(message.snapshot_id, self.snapshots[message.snapshot_id][1].address)

    def ask(self, tokens, length=4, marks=()):
        job = Job(Prompt(tokens, list(marks)), Sampling(len(self.outputs)), 8192, length)
        answer = Inputs(Vocabulary(self.model), None).decoding(protocol.Generate(len(self.outputs), job, []))
        write = answer.sample

        def watched(rows, draft, ranked):
            before = rows.copy()
            written, ending = write(rows, draft, ranked)
            self.seen += [(answer.request.tokens + draft[:row], before[row]) for row in range(len(written))]
            return written, ending

        answer.sample = watched
        self.outputs[answer.request.id] = []
        self.generator.submit(answer)
        return answer

    def finish(self):
        while not all(outputs and outputs[-1].ending for outputs in self.outputs.values()):
            self.step()

    def count(self, kind):
        return sum(isinstance(message, kind) for message in self.messages)

    def error(self):
        """The worst difference from a fresh run, over a spread of the rows that were sampled from."""
        with Direct(self.path) as direct:
            errors = []
            for tokens, logits in self.seen[:: -max(1, len(self.seen) // 24)]:
                direct.clear()
                fresh = direct.read(tokens)[32:127]
                errors.append(np.abs(logits[32:127] - fresh).max() / fresh.std())
            return max(errors)


@pytest.fixture(scope="module", params=tiny.ARCHITECTURES)
def path(request, tmp_path_factory):
    return tiny.write(request.param, tmp_path_factory.mktemp("logits"))


@pytest.fixture
def start(path):
    engines = []

    def start(pool=1024, slots=4, snapshots=None, rollback=0):
        engines.append(Engine(path, ContextShape(pool, slots, 64, 16, rollback_tokens=rollback), snapshots))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def test_sharing_with_running_and_idle_sequences(start):
    engine, document = start(), text(0, 150)
    together = [engine.ask(document + text(n, 20), 8) for n in (1, 2, 3)]
    engine.finish()
    later = engine.ask(document + text(4, 50))
    engine.finish()

    assert [answer.request.cached_tokens >= 150 for answer in [*together, later]] == [False, True, True, True]
    assert engine.error() < TOLERANCE


def test_next_turn_after_a_rewritten_answer(start):
    engine, turn = start(), text(0, 150)
    engine.ask(turn + text(1, 5), 60, marks=[150])
    engine.finish()
    engine.seen.clear()
    answer = engine.ask(turn + text(2, 6))
    engine.finish()

    assert answer.request.cached_tokens == 150
    assert engine.error() < TOLERANCE


def test_pausing_in_a_full_pool(start):
    engine = start(pool=512)
    for seed in range(3):
        engine.ask(text(seed, 40), 220)
    engine.finish()

    assert engine.count(protocol.Saved) and engine.count(protocol.Wanted)
    assert engine.error() < TOLERANCE


def test_restoring_into_another_runner_with_another_pool(start):
    first, document = start(), text(0, 150)
    first.ask(document + text(1, 10), 40, marks=[150])
    first.finish()
    assert first.generator.save_one()
    while first.generator.snapshots.handing_over:
        first.serve()
    second = start(pool=512, slots=2, snapshots=first.snapshots)
    answer = second.ask(document + text(2, 6))
    second.finish()

    assert answer.request.cached_tokens == 150
    assert second.error() < TOLERANCE


def test_growing_keeps_cells_shared(start):
    engine, document = start(pool=512), text(0, 300)
    answers = [engine.ask(document + text(n, 5), 60) for n in (1, 2, 3)]
    while len(engine.seen) < 12:
        engine.generator.step()
    engine.generator.resize(
        replace(engine.context.shape, pool_tokens=768), engine.context.workspace_bytes
    )  # too small for three copies
    engine.seen.clear()
    engine.finish()

    assert all(answer.request.cached_tokens >= 300 for answer in answers[1:])
    assert engine.error() < TOLERANCE


def test_wrong_drafts_leave_no_trace_even_in_a_copy_made_straight_after(start):
    engine = start(rollback=4)
    answer = engine.ask(text(0, 100), 60)
    engine.generator._drafts = lambda: {answer.request: [33, 34, 35]}
    while len(engine.seen) < 40:
        engine.generator.step()
    twin = engine.ask(answer.request.tokens + text(1, 3))
    engine.finish()

    assert twin.request.cached_tokens >= 139
    assert sum(output.drafted_tokens for output in engine.outputs[0]) > 100
    assert engine.error() < TOLERANCE


def test_short_chunks_and_drafts_deep_in_the_cache(start):
    engine, document = start(), text(0, 600)
    first = engine.ask(document + text(1, 20), 40, marks=[600])
    engine.generator._drafts = lambda: {} if engine.context.recurrent else {first.request: [33] * 15}
    engine.finish()
    for seed in 2, 3:
        engine.ask(document + text(seed, 20), 2)
    engine.finish()

    assert engine.error() < TOLERANCE


def test_rehearsal_leaves_nothing_behind(start):
    engine = start()
    rehearse(engine.context, None, lambda: None)
    for seed in range(4):
        engine.ask(text(seed, 180))
    engine.finish()

    assert engine.error() < TOLERANCE


def test_tolerance_fails_a_wrong_cache(start):
    engine, document = start(), text(0, 150)
    first = engine.ask(text(5, 150), 1)
    engine.generator.step()
    sequence = first.request.sequence
    engine.finish()
    sequence.tokens[:] = document  # the cache now believes that it holds another text
    engine.seen.clear()
    answer = engine.ask(document + text(1, 3))
    engine.finish()

    assert answer.request.cached_tokens == 150
    assert engine.error() > 10 * TOLERANCE
