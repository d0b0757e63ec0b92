import json
import os
import sys
from pathlib import Path

import pytest

from pannier.cli.agents import AGENTS, Target
from pannier.cli.launch import check_batch_arguments, proxy_exceptions
from pannier.errors import PannierError
from tests.support.command import pannier

TARGET = Target("http://127.0.0.1:9", "s3cret", "team/coder", 40_000, frozenset({"tools"}), Path("scratch"))
REPORTER = "import json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\nsys.exit(7)\n"


@pytest.fixture
def env(stub, tmp_path):
    """With a `claude` that prints what it was given, and a server that has one model with tools."""
    (tmp_path / "report.py").write_text(REPORTER)
    program = tmp_path / ("claude.cmd" if os.name == "nt" else "claude")
    start = f'"{sys.executable}" "{tmp_path / "report.py"}"'
    program.write_text(f"@{start} %*" if os.name == "nt" else f'#!/bin/sh\nexec {start} "$@"')
    program.chmod(0o755)
    stub.replies["/api/tags"] = [{"models": [{"name": "plain"}, {"name": "coder", "capabilities": ["tools"]}]}]
    stub.replies["/api/show"] = lambda body: [{"capabilities": ["tools"] * (body["model"] == "coder")}]
    stub.replies["/api/generate"] = [{"context_length": 40_000}]
    return stub.env | {"PATH": str(tmp_path), "PANNIER_API_KEY": "s3cret"}


def test_agent_gets_the_only_fitting_model_its_arguments_and_the_exit_status(env):
    arguments, seen = json.loads(pannier(env, "launch", "claude", "--", "-p", "a b", "--help", status=7).stdout)

    assert arguments == ["--model", "coder", "-p", "a b", "--help"]
    assert (seen["ANTHROPIC_AUTH_TOKEN"], seen["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("s3cret", "40000")


def test_missing_agent_and_unfit_model_name_their_remedies(env):
    assert "npm install -g @openai/codex" in pannier(env, "launch", "codex", status=1).stderr
    assert "`tools`, which plain lacks" in pannier(env, "launch", "claude", "--model", "plain", status=1).stderr


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_learns_the_server_model_and_context_and_no_argument_shows_the_key(name):
    setup = AGENTS[name].setup(TARGET)

    assert all(fact in repr(setup) for fact in (TARGET.url, TARGET.model))
    assert "40000" in repr(setup) or ("30000" in repr(setup) and "10000" in repr(setup))
    assert TARGET.key in setup.environment.values()
    assert TARGET.key not in repr([setup.arguments, setup.files])
    assert all(path.parent == TARGET.scratch for path in setup.files)
    check_batch_arguments([f"{name}.cmd", *setup.arguments])


def test_batch_file_gets_no_argument_that_windows_would_run():
    check_batch_arguments(["codex", "a & b"])
    with pytest.raises(PannierError, match="'&'"):
        check_batch_arguments(["codex.CMD", "a & b"])


def test_only_this_machine_is_excepted_from_the_proxy():
    assert proxy_exceptions("http://127.0.0.1:9", {"NO_PROXY": "corp"})["no_proxy"] == "corp,127.0.0.1"
    assert proxy_exceptions("https://models.example:9", {}) == {}
