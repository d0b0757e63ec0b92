"""Dry runs of large models, held against logs of real CUDA loads and against machines that users reported."""

import json
import os

import pytest

from pannier.fleet.placing import Placer
from pannier.planner.plan import HOST, MIB, LoadOptions
from pannier.settings import Settings
from tests.planner.made_up import GIB, card, host
from tests.support import shapes, tiny
from tests.support.command import pannier
from tests.support.registry import Registry


@pytest.fixture
def plan(tmp_path):
    placer = Placer(Settings(cache_dir=tmp_path))

    def planned(files, *sizes, **load_options):
        cards = [card(f"GPU{index}", gib, "imagined") for index, gib in enumerate(sizes)]
        found = placer.plan(files, [*cards, host()], LoadOptions(**load_options), 0)
        assert found.fits and all(share.total <= share.capacity for share in found.shares)
        return found

    return planned


@pytest.fixture
def command(tmp_path):
    env = {**os.environ, "PANNIER_CACHE": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "models")}
    return lambda *args, status=0: pannier(env, "plan", *args, status=status)


def is_wholly_on_cards(found):
    on_host = found.host_share
    return (on_host.layers, on_host.cache, on_host.projector, found.placement.host_experts) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("model", "logged"), [(shapes.qwen2vl_7b, (7165.44, 552.23, 448)), (shapes.phi4_14b, (8354.71, 275.62, 1600))]
)
def test_plan_gives_the_figures_of_real_cuda_logs(command, tmp_path, model, logged):
    result = json.loads(command(model(tmp_path).weights, "--num-ctx", 8192, "--devices", "24GiB", "--json").stdout)

    device, on_host = result["devices"]
    assert (device["weights"] / MIB, on_host["weights"] / MIB, device["cache"] / MIB) == pytest.approx(logged, abs=0.01)
    assert result["fits"] and list(result) == ["fits", "context", "devices", "draft"]
    assert " ".join(device) == "name capacity layers weights cache compute projector reserve draft"
    assert (device["capacity"], on_host["name"]) == (24 * GIB, HOST)


def test_gemma_and_its_projector_are_wholly_on_two_unequal_cards_in_either_order(plan, tmp_path):
    files = shapes.gemma3_12b(tmp_path)

    for sizes in ((10.6, 3.9), (3.9, 10.6)):
        found = plan(files, *sizes)
        assert is_wholly_on_cards(found) and found.shape.pool_tokens >= 8192
        assert sum(share.projector for share in found.shares) > os.path.getsize(files.projector)  # noqa: PTH202


def test_hybrid_27b_is_wholly_on_12_and_8_gib(plan, tmp_path):
    found = plan(shapes.qwen35_27b(tmp_path), 12, 8)

    assert is_wholly_on_cards(found) and found.shape.pool_tokens >= 8192


def test_deepseek_is_planned_on_eight_unequal_cards_in_under_five_seconds_of_processor_time(plan, tmp_path):
    files, before = shapes.deepseek_671b(tmp_path), sum(os.times()[:4])

    found = plan(files, 78.7, 78.7, 78.7, 68.3, 57.6, 57.6, 35.6, 35.6)

    assert sum(os.times()[:4]) - before < 5
    assert is_wholly_on_cards(found) and sum(share.weights for share in found.shares) > 370 * GIB


@pytest.mark.parametrize(
    ("model", "gib", "theirs_mib"), [(shapes.qwen3_8b, 3.4, 1775), (shapes.qwen3_30b_a3b, 8, 5932)]
)
def test_more_is_on_the_card_than_llama_cpps_own_fit_puts_there(plan, tmp_path, model, gib, theirs_mib):
    found = plan(model(tmp_path), gib)

    assert found.shape.pool_tokens == 8192
    assert found.shares[0].weights / MIB > theirs_mib + 100


def test_command_draws_each_device_and_says_why_layers_are_on_the_cpu(command, tmp_path):
    shown = command(shapes.qwen3_8b(tmp_path).weights, "--devices", "3.4GiB", "--ram", "16GiB").stdout

    bars = [line for line in shown.splitlines() if "[" in line]
    assert [bar.split()[0] for bar in bars] == ["GPU0", "CPU"] and bars[1].endswith("of 16 GiB")
    assert all(letter in bars[0].split()[1] for letter in "WKCR")
    assert "The largest context is" in shown and "layers are on the CPU because" in shown


def test_command_gives_the_largest_context_when_the_one_asked_for_does_not_fit(command, tmp_path):
    options = shapes.qwen3_8b(tmp_path).weights, "--devices", "", "--ram", "7GiB", "--json", "--num-ctx"

    refused = json.loads(command(*options, 40000).stdout)

    assert not refused["fits"] and 8192 < refused["context"] < 16384
    assert json.loads(command(*options, refused["context"]).stdout)["fits"]


def test_command_plans_a_model_that_is_not_downloaded_as_it_would_the_file(command, tmp_path):
    weights, options = tiny.write("llama", tmp_path), ("--devices", "1GiB", "--ram", "1GiB", "--json")
    with Registry() as registry:
        remote = command(f"http://{registry.add('me/model:v1', model=weights.read_bytes())}", *options)

    assert remote.stdout == command(weights, *options).stdout


def test_command_names_what_is_wrong_with_a_file(command, tmp_path):
    (tmp_path / "text.GGUF").write_text("These are not weights, however long the file is.")

    assert "not a GGUF file" in command(tmp_path / "text.GGUF", status=1).stderr
    assert "there is no file" in command(tmp_path / "absent.gguf", status=1).stderr
    assert "cannot be used as main model" in command(shapes.gemma3_12b(tmp_path).projector, status=1).stderr
