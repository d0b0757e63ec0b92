"""A draft takes only memory that is left, and gives it up first."""

from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from pannier.errors import RunnerError
from pannier.fleet.policy import room
from pannier.fleet.policy.backoff import Backoff
from pannier.planner import drafts, search
from pannier.planner.fitting import Fitter
from pannier.planner.plan import HOST, MIB, DraftSource, LoadOptions
from tests.planner.made_up import GIB, MadeUp, card, host
from tests.support import drafted, tiny
from tests.support.server import Server
from tests.support.streams import generate, loaded

OPTIONS = LoadOptions(pool_tokens=8192)


@dataclass
class Drafted(MadeUp):
    draft_bytes: int = 500 * MIB

    @property
    def traits(self):
        return replace(super().traits, recurrent=self.state > 0)

    def measure_draft(self, draft, placement, shape):
        if not self.draft_bytes:
            raise RunnerError("llama.cpp cannot load it")
        return {next(iter(draft.placement.device_ids), HOST): self.draft_bytes}


def planned(devices, model=None, kind="model"):
    model = model or Drafted()
    plain = search.plan(model, devices, OPTIONS, 0)
    return plain, drafts.with_draft(plain, DraftSource("small", kind), Fitter(model, devices))


@pytest.mark.parametrize(("gib", "sizes"), [(4, [500 * MIB, 0]), (3.1, [0, 0]), (2, [0, 500 * MIB])])
def test_draft_goes_where_there_is_room_and_changes_nothing_else(gib, sizes):
    plain, plan = planned([card("a", gib), host()])

    assert (plan.placement, plan.shape, plan.context) == (plain.placement, plain.shape, plain.context)
    assert [share.draft for share in plan.shares] == sizes
    assert any("is not used: it needs" in reason for reason in plan.reasons) == (not any(sizes))


def test_draft_that_does_not_load_is_left_out_with_the_reason():
    _, plan = planned([host()], Drafted(draft_bytes=0))

    assert plan.fits and not plan.draft and "cannot load it" in plan.reasons[-1]


@pytest.mark.parametrize(("gib", "rollback_tokens"), [(64, 3), (8, 0)])
def test_recurrent_model_gets_a_draft_only_with_the_memory_to_roll_back(gib, rollback_tokens):
    plain, plan = planned([host(gib)], Drafted(state=4 * MIB, trained=8192), "own head")

    assert (plain.shape.rollback_tokens, plan.shape.rollback_tokens) == (0, rollback_tokens)
    assert bool(plan.draft) == bool(rollback_tokens) != ("recurrent" in plan.reasons[-1])


def test_pool_grows_beside_the_draft_or_else_in_its_place():
    _, plan = planned([card("a", 8), host()])

    assert drafts.grown(Drafted(), plan, [card("a", 0.7), host()], 16384).draft
    assert drafts.grown(Drafted(), plan, [card("a", 0.2), host()], 16384).draft is None
    assert drafts.grown(Drafted(), plan, [card("a", 0.1), host()], 16384) is None


@pytest.mark.parametrize(("free_gib", "given_up", "victims"), [(3.0, (), ()), (2.6, ("old",), ()), (1, (), ("old",))])
def test_another_model_takes_a_draft_before_it_evicts(free_gib, given_up, victims):
    model, (_, old) = Drafted(), planned([card("a", 8), host()])
    planner = room.Planner(lambda *asked: search.plan(model, *asked), None, lambda *_: 8192, lambda: False)
    question = room.Question("new", "new", OPTIONS, Backoff(), (room.Tenant("old", old, False, False),), {}, 0, 0, None)
    probed = replace(card("a", 8), free_bytes=int(free_gib * GIB))

    found = room.find(question, [probed, host()], planner)

    assert (found.drafts, found.victims) == (given_up, victims)


def test_draft_is_the_first_thing_given_up_when_memory_runs_out():
    _, plan = planned([card("a", 8), host()])

    assert Backoff().after(plan, "a", in_a_step=True) == Backoff(draft=False)


def test_server_names_its_drafts_and_frees_one_for_another_model(tmp_path):
    path = tiny.write("llama", tmp_path)
    large_draft = tiny.write("llama", tmp_path, layers=24, width=256, feed_forward=64, tensor_type="Q8_0")
    with Server(tmp_path, PANNIER_RAM="315MiB") as server:
        server.add("drafted", path, draft_files={"draft.gguf": server.upload(large_draft)})
        server.add("headed", drafted.with_head(tmp_path))
        assert generate(server, "drafted").json()["done"]
        before = loaded(server)["drafted"]
        assert generate(server, "headed").json()["done"]
        after = loaded(server)

        assert before["plan"]["draft"] == "its DRAFT model" and "Drafts come from its DRAFT model" in server.log()
        assert (after["drafted"]["pid"], after["drafted"]["plan"]["draft"]) == (before["pid"], None)
        assert after["headed"]["plan"]["draft"] == "its MTP head"
        assert generate(server, "drafted").json()["done"]
