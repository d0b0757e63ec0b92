from pannier.engine.generate.outbox import Outbox


def sends(step_s):
    outbox = Outbox()
    for step in range(6):
        outbox.add([step], step_s)
        if outbox.is_due:
            yield len(outbox.take())


def test_quick_steps_are_sent_a_frame_at_a_time_and_slow_ones_at_once():
    assert list(sends(0.009)) == [3, 3]
    assert list(sends(0.02)) == [1] * 6
