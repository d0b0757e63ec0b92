from pannier.fleet.policy.backoff import Backoff
from pannier.fleet.policy.eviction import as_good, available, fewest
from pannier.fleet.policy.state import Ticket
from pannier.planner.plan import HOST, ContextShape, Device, LoadOptions, Placement, Plan, Share

CARD = "GPU-1"


def plan(on_card=0, on_host=0, layers=10, card=CARD):
    shares = Share(card, "card", 0, weights=on_card), Share(HOST, HOST, 0, weights=on_host)
    return Plan(True, 0, ContextShape(8192, 4, 512, 32), Placement(((card, layers),)), shares)


def test_least_recently_used_go_first_and_no_more_than_needed():
    sizes = {"oldest": 1, "old": 5, "new": 5}

    def evicted(need):
        return fewest(list(sizes), lambda names: sum(sizes[name] for name in names) >= need)

    assert [evicted(need) for need in (0, 1, 5, 6, 10)] == [[], ["oldest"], ["old"], ["oldest", "old"], ["old", "new"]]


def test_spilling_to_the_host_is_not_good_enough_when_evicting_would_avoid_it():
    assert not as_good(plan(layers=6), ideal=plan(layers=10))
    assert as_good(plan(layers=6), ideal=plan(layers=6))


def test_leaving_models_give_their_memory_back_and_the_host_budget_counts_those_that_stay():
    devices = [Device(CARD, "card", 10, 100), Device(HOST, HOST, 80, 80, "host")]
    found = available(devices, staying=[plan(40, 30)], leaving=[plan(35, 5)], snapshot_bytes=0)

    assert [device.free_bytes for device in found] == [45, 50]


def test_card_whose_probe_failed_has_no_room_even_after_an_eviction():
    devices = [Device(CARD, "card", 0, 100, problem="no answer")]

    assert available(devices, [], [plan(35)], 0)[0].free_bytes == 0


def test_graphs_are_given_up_first_then_batch_and_memory_and_at_last_the_device():
    card, ladder = [Device(CARD, "card", 1000, 1000)], [Backoff()]
    for _ in range(6):
        ladder.append(ladder[-1].after(plan(800), CARD, in_a_step=True))
    room = [backoff.limit(card)[0].free_bytes for backoff in ladder]

    assert (ladder[1].environment, ladder[1].applied_to(LoadOptions())) == (
        {"GGML_CUDA_DISABLE_GRAPHS": "1"},
        LoadOptions(),
    )
    assert ladder[2].applied_to(LoadOptions()).batch_tokens == 256
    assert room[:3] == [1000, 1000, 600] and room[2:] == sorted(room[2:], reverse=True) and room[-1] == 0


def test_request_that_asks_for_nothing_changes_nothing():
    held = LoadOptions(gpu_layers=0, spread=True)

    assert Ticket(0, "m", "", LoadOptions()).applied_to(held) == held
    assert Ticket(0, "m", "", LoadOptions(threads=2)).applied_to(held) == LoadOptions(
        gpu_layers=0, spread=True, threads=2
    )
