"""What the page is told, without a browser."""

from pannier.api.events import EventLog
from pannier.fleet import overview
from pannier.fleet.policy import events
from pannier.fleet.policy.decide import decide
from pannier.fleet.policy.ledger import Ledger
from pannier.fleet.policy.state import Limits, State
from pannier.fleet.status import stage
from pannier.planner.plan import HOST, ContextShape, Device, LoadOptions, Placement, Plan, Share
from tests.support import scripted


def test_burst_of_one_event_does_not_push_out_its_cause():
    log = EventLog()
    log.add("The cause\nand the engine's own output", alarming=True)
    for _ in range(500):
        log.add("The refusal", alarming=True)

    assert [(each.text, each.times) for each in log.newest_first()] == [("The refusal", 500), ("The cause", 1)]


def test_model_is_planned_for_the_memory_that_loaded_ones_would_give_back():
    shares = Share("w:1", "w:1", 80, weights=50), Share(HOST, HOST, 100, weights=30)
    plan = Plan(True, 0, ContextShape(512, 1, 1, 1), Placement((("w:1", 1),)), shares)
    devices = [Device("w:1", "w:1", 0, 0, "worker"), Device(HOST, HOST, 40, 100, "host")]
    node = overview.Node("n", devices, [overview.Running("m", "", 512, 0, None, plan, {})])

    assert [device.free_bytes for device in overview.emptied(node)] == [80, 70]


def test_request_is_loading_until_its_model_has_to_wait_for_memory():
    state = State(Limits(LoadOptions(), 300, 512, None, 30), Ledger(0))
    decide(state, events.Arrived(1, "m", "m", "", LoadOptions(), None, False), 0)
    decide(state, events.FilesOpened("m"), 0)
    assert stage(state, 1, None) == "loading"

    decide(state, events.Searched(None), 0)
    assert stage(state, 1, None) == "waiting"


def test_event_of_a_failed_request_does_not_quote_the_answer(server, tmp_path):
    model = server.add("page/repeater", scripted.write(tmp_path, ['["secret",', '"secret"]']))
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}

    reply = server.http.post("/api/generate", json={"model": model, "prompt": "x", "format": schema, "stream": False})

    assert reply.status_code == 500 and "secret" in reply.text
    state = server.http.get("/ui/state")
    assert "broke a rule of its schema" in state.text and "secret" not in state.text
