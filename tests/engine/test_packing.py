"""Packing the weights of a loaded model: the logits and the memory stay as they were."""

from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from pannier.engine.generate.packer import Packer
from pannier.engine.llama import acceleration, loading, packing
from pannier.engine.llama.context import Context
from pannier.engine.schedule.step_costs import StepCosts
from pannier.kernels import instructions
from pannier.planner.plan import MIB, ContextShape, Files, Placement, worker_id
from tests.support import drafted, tiny

pytestmark = pytest.mark.skipif(not instructions.of_this_processor(), reason="no kernels for this processor")


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr(acceleration, "wins", lambda *_: True)
    with ExitStack() as stack:

        def open_context(path, **options):
            model = stack.enter_context(closing(loading.load_model(Files(str(path)), Placement(), **options)))
            return stack.enter_context(closing(Context(model, ContextShape(256, 1, 64, 16), 2, [], 0)))

        yield open_context


def logits(context):
    """Of a prefill and of steps of each small size, from an empty cache."""
    context.cut(0, 0)
    runs = [(list(range(start + 40, end + 40)), start, 0, 1) for start, end in [(0, 30), (30, 33), (33, 35), (35, 36)]]
    return np.array([context.logits([run])[0].copy() for run in runs])


def pack_all(context):
    while context.pack_weights():
        pass
    return context.model.packed.count


def resident_bytes(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


@pytest.mark.parametrize("arch", tiny.ARCHITECTURES)
def test_logits_stay_the_same_to_the_bit(arch, opened, tmp_path):
    context = opened(tiny.write(arch, tmp_path, tensor_type="Q4_0"))
    before = logits(context)

    assert pack_all(context) > 10
    assert np.array_equal(logits(context), before)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux says what of a file is mapped")
@pytest.mark.parametrize("tied", [False, True])
def test_packed_weights_take_the_place_of_the_file_in_memory(tied, opened, tmp_path):
    arch, metadata, tensors = drafted.read(tiny.write("llama", tmp_path, width=512, feed_forward=4096, vocabulary=8000))
    if tied:
        del tensors["output.weight"]
    path = tiny.save(tmp_path / "model.gguf", arch, metadata, tensors, "Q8_0")
    context = opened(path)
    logits(context)
    before = resident_bytes(path)

    pack_all(context)
    logits(context)
    context.pack_weights()

    assert before > 15 * MIB
    assert resident_bytes(path) < (1 if tied else 6) * MIB  # a table that is only looked up stays


def test_weights_that_were_read_and_not_mapped_are_left_alone(opened, tmp_path):
    context = opened(tiny.write("llama", tmp_path, tensor_type="Q4_0"), use_mmap=False)
    before = logits(context)

    assert pack_all(context) == 0
    assert np.array_equal(logits(context), before)


def test_nothing_is_packed_on_a_host_that_is_full(opened, tmp_path, monkeypatch):
    context = opened(tiny.write("llama", tmp_path, tensor_type="Q4_0"))
    logits(context)
    monkeypatch.setattr(packing.host, "free_bytes", lambda: 100 * MIB)

    assert pack_all(context) == 0


def test_nothing_is_packed_that_a_card_may_borrow():
    worker = worker_id("10.0.0.2:50052", 0), 3

    assert acceleration.packed_weights(Placement(layers=(worker,)))
    assert not acceleration.packed_weights(Placement(layers=(("CUDA0", 3), worker)))


def test_busy_model_packs_now_and_then_and_has_its_steps_timed_anew_at_the_end():
    left, costs, seen = [True, True, False], StepCosts(), []
    packer = Packer(lambda: left.pop(0), costs)
    for _ in range(2):
        costs.record_decode(3, 1.0, drafted=True)
    for _ in range(6):
        packer.decoded(1.0)
        seen.append((len(left), costs.knows(3)))

    assert seen == [(3, True), (2, True), (2, True), (1, True), (1, True), (0, False)]
