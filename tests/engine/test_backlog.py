from hypothesis import given
from hypothesis import strategies as st

from pannier.engine.embed.backlog import Backlog


def backlog_of(*requests):
    backlog = Backlog()
    for request, lengths in enumerate(requests):
        backlog.add(request, lengths)
    return backlog


def test_room_is_filled_with_the_longest_passages_that_fit():
    assert backlog_of([10, 70, 40, 30]).pack(room=100, slots=8) == [(0, 1), (0, 3)]


def test_requests_share_a_batch_evenly():
    picks = backlog_of([10] * 9, [10] * 9).pack(room=40, slots=8)

    assert [pick.request for pick in picks] == [0, 1, 0, 1]


def test_small_request_waits_one_batch_behind_a_large_one():
    backlog = backlog_of([100] * 1000, [5])

    assert [backlog.pack(room=100, slots=8)[0].request for _ in range(2)] == [0, 1]


def test_long_passage_is_not_starved_by_short_ones_and_runs_alone():
    backlog = backlog_of([5] * 1000, [500])
    backlog.pack(room=100, slots=8)

    assert backlog.pack(room=100, slots=8) == [(1, 0)]


def test_last_batches_shrink_so_that_lanes_end_together():
    backlog, sizes = backlog_of([32] * 40, [500]), []
    backlog.remove(1)
    while backlog:
        sizes.append(32 * len(backlog.pack(room=256, slots=8, lanes=2)))

    assert (sizes[0], sizes[-3:]) == (256, [160, 64, 32])


def test_removed_request_is_not_packed():
    backlog = backlog_of([5], [5])
    backlog.remove(0)

    assert backlog.pack(room=100, slots=8) == [(1, 0)]
    assert not backlog


@given(st.lists(st.lists(st.integers(1, 60), max_size=12), max_size=5), st.integers(1, 100), st.integers(1, 6))
def test_every_passage_is_packed_once_within_the_limits(requests, room, slots):
    backlog, packed = backlog_of(*requests), []
    while backlog:
        picks = backlog.pack(room, slots)
        assert 1 <= len(picks) <= slots
        assert len(picks) == 1 or sum(requests[request][passage] for request, passage in picks) <= room
        packed += picks

    assert sorted(packed) == [(r, p) for r, lengths in enumerate(requests) for p in range(len(lengths))]


def test_clients_take_turns_however_many_requests_each_has():
    backlog = Backlog()
    for request in range(5):
        backlog.add(request, [10, 10], "crowd")
    backlog.add(5, [10, 10], "other")

    assert [backlog.pack(10, 1)[0].request for _ in range(5)] == [0, 5, 1, 5, 2]


def test_passages_of_batch_priority_wait_for_all_others():
    backlog = Backlog()
    backlog.add(0, [10] * 3, "indexer", yields=True)
    backlog.add(1, [10] * 3, "ann")

    assert [[pick.request for pick in backlog.pack(20, 8)] for _ in range(4)] == [[1, 1], [1], [0, 0], [0]]
    assert not backlog
