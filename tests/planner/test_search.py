import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pannier.errors import InvalidRequestError
from pannier.planner import reserves, search
from pannier.planner.costs import Projector
from pannier.planner.drafts import grown
from pannier.planner.fitting import Fitter
from pannier.planner.plan import HOST, MIB, LoadOptions, describe
from tests.planner.made_up import GIB, MadeUp, card, host

EYES = Projector(900 * MIB, 0, non_causal=True)


def plan(model, *cards, ram=64, min_tokens=0, **load_options):
    return search.plan(model, [*cards, host(ram)], LoadOptions(**load_options), min_tokens)


def layers(found):
    return dict(found.placement.layers)


def test_model_that_fits_one_card_takes_the_fastest_that_holds_it():
    cards = card("slow", 48, speed=300), card("fast", 8, speed=900), card("small", 1, speed=2000)

    assert layers(plan(MadeUp(), *cards)) == {"fast": 21}


def test_as_few_cards_as_possible_are_used_and_the_fastest_is_filled_first():
    found = plan(MadeUp(), card("a", 2, speed=1), card("b", 2, speed=9), card("c", 0.5, speed=5), pool_tokens=8192)

    assert found.placement.layers == (("a", 7), ("b", 14))


def test_equal_cards_are_filled_evenly():
    assert sorted(layers(plan(MadeUp(), card("a", 2.5), card("b", 2.5), pool_tokens=8192)).values()) == [10, 11]


def test_two_local_cards_come_before_one_worker():
    assert set(layers(plan(MadeUp(), card("far:1", 64, "worker"), card("a", 2), card("b", 2)))) == {"a", "b"}


def test_spread_uses_every_card():
    assert set(layers(plan(MadeUp(), card("a", 24), card("b", 24), spread=True))) == {"a", "b"}


@pytest.mark.parametrize(("gib", "trained", "pool"), [(80, 131072, 32768), (80, 2048, 8192), (3.6, 131072, 16384)])
def test_pool_on_a_card_is_as_large_as_fits_up_to_a_cap(gib, trained, pool):
    assert plan(MadeUp(trained=trained), card("a", gib)).shape.pool_tokens == pool


@pytest.mark.parametrize(("min_tokens", "pool"), [(0, 512), (2049, 4096), (40000, 65536)])
def test_pool_on_the_host_starts_small(min_tokens, pool):
    assert plan(MadeUp(), min_tokens=min_tokens).shape.pool_tokens == pool


def test_layers_are_given_up_for_8192_tokens_or_the_request_and_no_more():
    usual, long = plan(MadeUp(), card("a", 2.5)), plan(MadeUp(), card("a", 2.5), min_tokens=20000)

    assert (usual.shape.pool_tokens, long.shape.pool_tokens) == (8192, 20224)
    assert 21 > layers(usual)["a"] > layers(long)["a"]
    assert "layers are on the CPU because" in usual.reasons[0] and "more would hold them" in usual.reasons[0]


def test_slots_and_then_the_batch_shrink_before_a_layer_leaves():
    model = MadeUp(state=10 * MIB)
    found = [plan(model, card("a", mib / 1024)) for mib in (4600, 3800, 3200, 3110)]

    assert [(each.shape.slots, each.shape.batch_tokens) for each in found] == [(8, 512), (4, 512), (1, 512), (1, 256)]
    assert all(layers(each) == {"a": 21} for each in found)


def test_wished_slots_and_batch_are_kept_even_at_the_price_of_layers():
    found = plan(MadeUp(state=10 * MIB), card("a", 3.2), slots=6, batch_tokens=1024)

    assert (found.shape.slots, found.shape.batch_tokens) == (6, 1024)
    assert layers(found)["a"] < 21


def test_model_partly_on_the_host_has_too_few_slots_for_a_card_to_take_over_its_decoding():
    assert plan(MadeUp(), card("a", 24)).shape.slots == 32
    assert plan(MadeUp(), card("a", 2)).shape.slots < 32
    assert plan(MadeUp(), card("a", 24), gpu_layers=5).shape.slots < 32


def test_rollback_is_planned_only_with_room_to_spare_and_on_the_host_only_if_cheap():
    assert plan(MadeUp(state=MIB), card("a", 80)).shape.rollback_tokens == 7
    assert plan(MadeUp(state=MIB), card("a", 5.5)).shape.rollback_tokens == 0
    assert plan(MadeUp(state=MIB)).shape.rollback_tokens == 0
    assert plan(MadeUp(state=MIB // 8)).shape.rollback_tokens == 7


def test_experts_leave_before_any_layer_does():
    some, all_ = (plan(MadeUp(experts=GIB), card("a", gib)) for gib in (8, 2))

    assert (layers(some), some.placement.host_experts) == ({"a": 21}, 15)
    assert all_.placement.host_experts == 20 and layers(all_)["a"] < 21
    assert some.reasons[0].startswith("The experts of the first 15 layers are on the CPU")


def test_projector_goes_where_there_is_room_and_to_the_host_before_any_layer():
    both = plan(MadeUp(projector=EYES), card("small", 0.7), card("large", 3.4))
    tight = plan(MadeUp(projector=EYES), card("a", 3.2))

    assert both.placement.projector_device == "large" and both.host_share.layers == 0
    assert (tight.placement.projector_device, layers(tight)) == (HOST, {"a": 21})
    assert "projector is on the CPU" in tight.reasons[0]


@pytest.mark.parametrize(("image_tokens", "batch"), [(0, 512), (1120, 1120)])
def test_batch_holds_the_largest_non_causal_image(image_tokens, batch):
    model = MadeUp(projector=Projector(MIB, image_tokens, non_causal=True))

    assert plan(model, batch_tokens=64).shape.batch_tokens == batch


@pytest.mark.parametrize(("host_gib", "limit"), [(64, 1120), (3.3, 560), (2.9, 280)])
def test_images_lose_detail_only_when_nothing_else_fits_and_the_plan_says_so(host_gib, limit):
    model = MadeUp(projector=Projector(2000 * MIB, 1120, True, lower_limits={280: 500 * MIB, 560: 1000 * MIB}))

    found = search.plan(model, [host(host_gib)], LoadOptions(), 0)

    assert found.fits and found.placement.image_max_tokens == limit <= found.shape.batch_tokens
    assert found.host_share.projector == model.projector.size_at(limit)
    assert any(f"at most {limit} tokens of the model's 1,120" in each for each in found.reasons) == (limit < 1120)


def test_host_keeps_room_to_prepare_an_image_for_a_projector_on_a_card():
    plain, masked = (MadeUp(projector=Projector(MIB, 4096, False, scratch={4096: size})) for size in (0, GIB))

    with_scratch, without = (plan(model, card("a", 24)).host_share for model in (masked, plain))

    assert with_scratch.total - without.total == GIB and not with_scratch.projector


@pytest.mark.parametrize(("causal", "batch"), [(False, 8192), (True, 512)])
def test_embedding_model_can_read_its_longest_passage_with_an_output_per_token(causal, batch):
    shape = plan(MadeUp(pooling=True, causal=causal), card("a", 24)).shape

    assert (shape.pool_tokens, shape.batch_tokens, shape.max_outputs) == (8192, batch, batch)


def test_dry_run_that_overdraws_a_card_moves_layers_off_it():
    honest, surprising = (plan(MadeUp(split_compute=extra), card("a", 2)) for extra in (0, 500 * MIB))

    assert surprising.fits and layers(surprising)["a"] <= layers(honest)["a"] - 3


def test_dry_run_that_finds_room_left_moves_more_layers_onto_the_card():
    honest, modest = (plan(MadeUp(split_compute=extra), card("a", 2.1), batch_tokens=512) for extra in (0, -60 * MIB))

    assert modest.fits and layers(modest)["a"] > layers(honest)["a"]


def test_card_that_could_not_be_probed_is_not_used_whatever_it_claims():
    found = plan(MadeUp(), card("stale", 48, problem="NVML cannot read its memory"), card("good", 8))

    assert layers(found) == {"good": 21}
    assert found.reasons == ("stale is not used: NVML cannot read its memory.",)


def test_shared_memory_is_counted_once():
    unified = card("MTL0", 2, shares_host=True)

    assert plan(MadeUp(), card("own", 2), ram=2).fits
    assert not plan(MadeUp(), unified, ram=2).fits
    assert plan(MadeUp(), unified, ram=4).fits


def test_num_gpu_main_gpu_and_named_devices_limit_the_choice():
    cards = card("CUDA0", 24), card("CUDA1", 8)

    assert layers(plan(MadeUp(), *cards, gpu_layers=5)) == {"CUDA0": 5}
    assert layers(plan(MadeUp(), *cards, gpu_layers=999)) == {"CUDA0": 21}
    assert plan(MadeUp(projector=EYES), *cards, gpu_layers=0).placement.device_ids == ()
    assert layers(plan(MadeUp(), *cards, main_gpu=1)) == {"CUDA1": 21}
    assert layers(plan(MadeUp(), *cards, devices=("cuda1",))) == {"CUDA1": 21}
    assert layers(plan(MadeUp(), *cards, devices=("CPU",))) == {}
    assert plan(MadeUp(), main_gpu=0).fits


@pytest.mark.parametrize(
    ("load_options", "hint"), [({"main_gpu": 2}, "0 to 0"), ({"devices": ("CUDA7",)}, "CUDA0, CPU")]
)
def test_wish_for_a_device_that_is_not_there_is_refused(load_options, hint):
    with pytest.raises(InvalidRequestError, match=hint):
        plan(MadeUp(), card("CUDA0", 24), **load_options)


def test_cache_type_that_cannot_work_falls_back_and_says_so():
    unsuited = plan(MadeUp(), cache_type="q4_0")
    without_flash = plan(MadeUp(), cache_type="q8_0", flash_attention=False)

    assert plan(MadeUp(), cache_type="q8_0").shape.cache_type == "q8_0"
    assert unsuited.shape.cache_type == without_flash.shape.cache_type == "f16"
    assert "does not suit" in unsuited.reasons[-1] and "needs flash attention" in without_flash.reasons[-1]


def test_model_that_cannot_fit_is_refused_with_the_numbers():
    found = plan(MadeUp(), card("a", 1), ram=1)

    assert not found.fits and describe(found)["context"] == 0
    assert "needs 2.3 GiB" in found.reasons[0] and "1 GiB on a, 1 GiB on CPU" in found.reasons[0]


def test_workspace_comes_only_out_of_what_the_host_has_left():
    roomy = plan(MadeUp())
    needed = roomy.host_share.total - roomy.workspace_bytes
    tight = plan(MadeUp(), ram=(needed + 1024) / GIB)

    assert roomy.workspace_bytes == reserves.WORKSPACE_BYTES
    assert (tight.fits, tight.shape, tight.workspace_bytes) == (True, roomy.shape, 1024)
    assert plan(MadeUp(), card("a", 24)).workspace_bytes == 0


def test_pool_grows_into_what_is_free_now_and_a_leased_worker_counts_as_it_was():
    model = MadeUp()
    on_card, on_worker = (plan(model, card("a", 4, kind), pool_tokens=8192) for kind in ("gpu", "worker"))
    left = 4 - on_card.shares[0].total / GIB

    assert grown(model, on_card, [card("a", left), host()], 16384).placement == on_card.placement
    assert grown(model, on_card, [card("a", left), host()], 32768) is None
    assert grown(model, on_card, [card("a", 0.1), host()], 16384) is None
    assert grown(model, on_worker, [card("a", 0, "worker"), host()], 16384).shape.pool_tokens == 16384
    assert grown(model, on_card, [host()], 16384) is None


def test_largest_context_counts_on_placing_the_model_again():
    model, devices = MadeUp(), [card("a", 4), host(3)]
    longest = search.largest_context(model, devices, LoadOptions())

    assert search.plan(model, devices, LoadOptions(), 0).context < longest < model.trained
    assert search.plan(model, devices, LoadOptions(), longest).fits
    assert search.largest_context(model, [host()], LoadOptions()) == model.trained
    assert search.largest_context(model, [host(1)], LoadOptions()) == 0


@settings(max_examples=200, deadline=None)
@given(
    model=st.builds(
        MadeUp,
        experts=st.sampled_from([0, 300 * MIB]),
        state=st.sampled_from([0, 5 * MIB]),
        window=st.sampled_from([0, 3000, 9000]),
        split_compute=st.sampled_from([0, 150 * MIB]),
        projector=st.sampled_from([None, EYES]),
    ),
    sizes=st.lists(st.floats(0, 8), max_size=4),
    ram=st.floats(0, 16),
    min_tokens=st.integers(0, 50000),
)
def test_plan_that_fits_overdraws_nothing_even_at_its_largest_context(model, sizes, ram, min_tokens):
    devices = [*(card(f"c{i}", gib, speed=i % 2, reserve_bytes=100 * MIB) for i, gib in enumerate(sizes)), host(ram)]
    found = search.plan(model, devices, LoadOptions(), min_tokens)

    assert found.fits or not search.plan(model, devices[-1:], LoadOptions(), min_tokens).fits
    assert sum(share.layers for share in found.shares) == 21 and found.host_share.id == HOST
    if found.fits:
        assert found.context >= found.shape.pool_tokens >= min_tokens
        assert found.shape.batch_tokens >= found.shape.max_outputs >= found.shape.slots
        for pool in (found.shape.pool_tokens, found.context):
            shares = Fitter(model, devices).check(found.placement, replace(found.shape, pool_tokens=pool)).shares
            assert all(share.total <= share.capacity for share in shares)
