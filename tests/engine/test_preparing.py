import threading

from pannier.engine.programs.preparing import Preparations

HUGE = 2_000_000


def test_cancelled_work_stops_or_never_starts_and_small_work_does_not_wait_for_it():
    bugs, done, begun, cancelled, finished = [], [], threading.Event(), threading.Event(), threading.Event()
    preparations = Preparations(None, bugs.append)

    def in_two_pieces():
        begun.set()
        cancelled.wait()
        preparations.check(0)
        done.append("second piece")

    preparations.start(0, in_two_pieces, HUGE)
    preparations.start(1, lambda: done.append("queued"), HUGE)
    preparations.start(2, finished.set, HUGE)
    begun.wait()
    preparations.start(3, lambda: done.append("small"), 10)
    for request_id in 0, 1:
        preparations.end(request_id)
    cancelled.set()
    finished.wait()

    assert (done, bugs) == (["small"], [])
