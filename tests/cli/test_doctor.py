import re

import pytest
from click.testing import CliRunner

from pannier import __version__
from pannier.api import server as api_server
from pannier.cli.main import pannier as group
from pannier.devices import nvidia, support
from pannier.engine.ipc import capabilities
from tests.support.command import pannier
from tests.support.server import free_port


def test_healthy_machine_is_described(stub):
    report = pannier(stub.env, "doctor").stdout

    assert re.search(r"^Backends +CPU.*RPC", report, re.MULTILINE) and re.search(r"CPU: .+ free of ", report)
    assert f"{stub.env['OLLAMA_MODELS']}: 0 model(s)" in report and f"Pannier {__version__} is running" in report
    assert "passed, with every capability" in report


def test_capability_that_the_engine_lacks_is_named_with_what_is_lost(stub, monkeypatch):
    missing = {capabilities.Capability.GRAPH_HOOKS: "it crashed"}
    monkeypatch.setattr(capabilities, "self_test", lambda _: capabilities.Report("1.0.0", "", missing))

    said = CliRunner().invoke(group, ["doctor"], env=stub.env, catch_exceptions=False).output

    assert "passed, but lacks: graph hooks" in said and "half the speed" in said


def test_taken_port_is_a_problem_and_a_silent_worker_a_warning(stub):
    stub.program = "Other/1.0"

    report = pannier(stub.env | {"PANNIER_WORKERS": f"127.0.0.1:{free_port()}"}, "doctor", status=1).stdout

    assert "Problem: the port is taken" in report and re.search(r"Warning: 127\S+ is not usable", report)


@pytest.mark.parametrize("command", ["doctor", "serve"])
def test_gpu_that_the_build_cannot_use_comes_with_the_command_that_mends_it(stub, monkeypatch, command):
    monkeypatch.setattr("pannier.llama_build.backends", lambda: frozenset({"cpu", "rpc"}))
    monkeypatch.setattr(nvidia, "names", lambda: ["NVIDIA RTX 4090"])
    monkeypatch.setattr(api_server, "serve", lambda settings: None)

    said = CliRunner().invoke(group, [command], env=stub.env, catch_exceptions=False).output

    assert "RTX 4090" in said and "CUDA" in said.upper()


def test_only_the_main_gpu_and_wanted_workers_are_worth_a_warning():
    gpus = [support.Gpu("the AMD GPU", ("rocm", "vulkan")), support.Gpu("the Intel GPU", ("vulkan",))]

    def warnings(*built, needs_rpc=False, own_build=False):
        return " ".join(support.warnings(built, gpus, needs_rpc=needs_rpc, own_build=own_build))

    assert "the AMD GPU. Run `pannier engine install rocm` or `pannier engine install vulkan`" in warnings("cpu")
    assert "unset PANNIER_ENGINE" in warnings("cpu", own_build=True)
    assert "-DGGML_RPC=ON" in warnings("hip", needs_rpc=True, own_build=True)
    assert warnings("cpu", "hip") == ""
