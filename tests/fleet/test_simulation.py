"""Seeded schedules of requests, cancellations, crashes, stalls, deletions and squeezes.

PANNIER_SCHEDULES sets how many are run.
"""

import os
import random

import pytest

from pannier.errors import BusyError, DoesNotFitError, NotFoundError, RunnerError
from pannier.fleet.policy import events
from pannier.planner.plan import HOST, MIB, LoadOptions
from tests.support.fleet_world import CARD, RUNNER_BYTES, TOKEN_BYTES, WORKER, World

SCHEDULES = int(os.environ.get("PANNIER_SCHEDULES", "3000"))
PARTS = 3
MODELS = {"small": (200 * MIB,), "embedder": (100 * MIB, True), "medium": (1200 * MIB,), "large": (2000 * MIB,)}


def schedule(seed):
    rng = random.Random(seed)
    sizes = rng.choice([{}, {}, {CARD: 2500 * MIB}, {WORKER: 2500 * MIB}, {CARD: 1500 * MIB, WORKER: 2400 * MIB}])
    limits = {"max_loaded": rng.choice([None, None, 1, 2]), "max_queue": rng.choice([2, 512, 512])}
    snapshot_bytes = rng.choice([0, 200 * MIB, 1 << 40])
    world = World(sizes | {HOST: rng.choice([3000, 4000, 8000]) * MIB}, MODELS, seed, snapshot_bytes, **limits)
    world.foreign[HOST] = rng.choice([0, 300 * MIB])
    keys, span_s = list(MODELS), rng.choice([5, 100, 600])
    pinned = rng.choice([None, None, None, "small"])
    for _ in range(rng.randrange(2, 12)):
        key, arrival = rng.choice(keys), rng.uniform(0, span_s)
        request = world.ask(
            arrival,
            key,
            prompt=rng.choice([50, 50, 600, 1500, 4000]),
            answer=rng.choice([80, 80, 800]),
            client=rng.choice("ab"),
            options=LoadOptions(batch_tokens=rng.choice([None] * 6 + [2, 3, 10**6])),
            keep_alive_s=rng.choice([None, None, 0]),
            pinned=key == pinned,
            poison=rng.choice([None] * 20 + [0, 1]),
        )
        if rng.random() < 0.15:
            world.at(arrival + rng.expovariate(1 / 20), world.end, request, "cancelled")
    for _ in range(rng.choice([0, 0, 2, 8])):
        time, key = rng.uniform(0, span_s + 200), rng.choice(keys)
        faults = [
            (world.kill, key),
            (world.stall, key),
            (world.deleted.add, key),
            (world.tell, events.UnloadAsked(key)),
            (world.squeeze, rng.choice(list(world.sizes)), rng.choice([0, 0.5, 1])),
        ]
        world.at(time, *rng.choice(faults))
    return world


def is_own_fault(world, request):
    """Whether a failure has its cause in the request, the operator's limits, or something outside the server."""
    error, pinned = request.outcome, any(other.pinned and other.key != request.key for other in world.requests)
    if isinstance(error, NotFoundError):
        return request.key in world.deleted
    if isinstance(error, BusyError):
        return "waiting already" in str(error) if world.state.limits.max_queue == 2 and not pinned else pinned
    if isinstance(error, RunnerError) and "alone" in str(error):
        return request.crashes >= 4 and (request.poison is not None or world.faults >= 2)
    if isinstance(error, RunnerError):
        return world.squeezed or world.faults >= 3
    assert isinstance(error, DoesNotFitError)
    needed = MODELS[request.key][0] + (request.length + 256) * TOKEN_BYTES + RUNNER_BYTES + 3 * MIB
    too_large = all(needed > size - world.foreign[device_id] for device_id, size in world.sizes.items())
    return request.options.batch_tokens == 10**6 or too_large or pinned or world.squeezed


@pytest.mark.parametrize("part", range(PARTS))
def test_every_request_ends_no_byte_is_promised_twice_and_nobody_fails_for_anothers_act(part):
    for seed in range(part, SCHEDULES, PARTS):
        world = schedule(seed)
        try:
            world.run(until=30_000)
            for request in world.requests:
                assert request.outcome, "a request never ends"
                assert request.outcome in ("done", "cancelled") or is_own_fault(world, request), request
                assert request.poison is None or request.outcome != "done"
                # Turns double, so all that is done again adds up to a few times the whole.
                assert request.prefilled <= (8 + request.crashes) * (request.prompt + request.answer), request
            assert all(model.pinned for model in world.state.models.values()), "a model stays for no reason"
            assert world.files == set(world.processes) == set(world.state.ledger.accounts)
        except AssertionError as failure:
            failure.add_note(f"in the schedule with seed {seed}:\n" + "\n".join(world.log[-30:]))
            raise
