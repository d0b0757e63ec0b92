from pannier.engine.generate.outbox import Outbox


def sends(step_s, urgent=False):
    outbox = Outbox()
    return [len(outbox.take()) for step in range(6) if outbox.add([step], step_s, urgent)]


def test_quick_steps_are_sent_a_frame_at_a_time_and_slow_or_urgent_ones_at_once():
    assert sends(0.009) == [3, 3]
    assert sends(0.02) == sends(0.009, urgent=True) == [1] * 6
