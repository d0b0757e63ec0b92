"""What the commands send, and how they take answers that a sound server never gives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pannier import __version__
from pannier.settings import Settings
from tests.support.command import Terminal, pannier

DONE = {"done": True, "done_reason": "stop"}
THOUGHTFUL = [{"thinking": "Hm"}, {"thinking": "m."}, {"response": "Yes."}, DONE]


def test_piped_text_goes_before_the_arguments_and_flags_go_anywhere(stub):
    stub.replies["/api/generate"] = [DONE]

    pannier(stub.env, "run", "--think", "m", "sum", "--keepalive", "-1s", "up", "--format={}", stdin="\ufeffcafé\n")
    pannier(stub.env, "run", "m", "--think=HIGH", "--verbose=false", "--format", "json", "--", "--think")

    first, second = stub.sent("/api/generate")
    assert (first["prompt"], first["think"], first["keep_alive"], first["format"]) == ("café\n sum up", True, -1, {})
    assert (second["prompt"], second["think"], second["format"]) == ("--think", "high", "json")


@pytest.mark.parametrize("flag", ["--think=hard", "--keepalive=10", "--format=yaml", "--dimensions=0", "--nonsense"])
def test_bad_flag_is_refused_before_any_request(stub, flag):
    assert "Error: " in pannier(stub.env, "run", "m", "hi", flag, status=1).stderr
    assert stub.calls == []


def test_thinking_is_framed_or_hidden(stub):
    stub.replies["/api/generate"] = THOUGHTFUL

    assert pannier(stub.env, "run", "m", "hi").stdout == "Thinking...\nHmm.\n...done thinking.\n\nYes.\n\n"
    assert pannier(stub.env, "run", "m", "hi", "--hidethinking").stdout == "Yes.\n\n"


def test_pipe_gets_the_exact_text_and_a_terminal_no_control_from_it(stub):
    text = "word " * 50 + "\x1b]0;title\x07end"
    stub.replies["/api/generate"] = [{"response": text[:251]}, {"response": text[251:]}, DONE]

    assert pannier(stub.env, "run", "m", "hi").stdout == text + "\n\n"
    with Terminal(stub.env, "run", "m", "hi") as terminal:
        assert "word\nword" in terminal.expect(r"\x1b]0;title\x07end")
        assert b"\x1b]" not in terminal.raw


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ([], 1, "broke its reply off"),
        ([{"error": "no\x1b[2J memory"}], 1, r"Error: no\x1b[2J memory"),
        (["<html>"], 1, "not Ollama's JSON"),
        ([{"done": True, "done_reason": "length"}], 0, "cut off at its token limit"),
    ],
)
def test_unfinished_reply_is_never_passed_off_as_whole(stub, ending, status, said):
    stub.replies["/api/generate"] = [{"response": "Half"}, *ending]

    done = pannier(stub.env, "run", "m", "hi", status=status)

    assert done.stdout == "Half\n\n" and said in done.stderr


def test_pull_draws_bars_on_a_terminal_and_plain_lines_elsewhere(stub):
    layer = [{"status": "pulling [abc]", "total": 5_000_000, "completed": n} for n in (0, 1, 5_000_000)]
    stub.replies["/api/pull"] = [{"status": "pulling manifest"}, *layer, {"status": "success"}]

    assert pannier(stub.env, "pull", "m").stderr == "pulling manifest\npulling [abc]\nsuccess\n"
    with Terminal(stub.env, "pull", "m", "--insecure") as terminal:
        terminal.expect("pulling [abc]: 100%")
        assert "5 MB" in terminal.expect("success")
    assert [body["insecure"] for body in stub.sent("/api/pull")] == [False, True]


def test_key_and_prefix_are_sent_and_no_redirect_is_followed(stub):
    stub.replies["/behind/api/tags"] = 307
    env = stub.env | {"OLLAMA_HOST": stub.env["OLLAMA_HOST"] + "/behind", "PANNIER_API_KEY": "sesame"}

    assert "answered 307" in pannier(env, "list", status=1).stderr
    assert [(path, headers["Authorization"]) for path, _, headers in stub.calls][1:] == [
        ("/behind/api/tags", "Bearer sesame")
    ]


def test_another_program_at_the_address_is_pointed_out(stub):
    stub.program = "nginx"

    assert "is not Pannier" in pannier(stub.env, "list").stderr


def test_version_warns_when_the_servers_differs(stub):
    stub.program = "pannier/0.0.1"

    done = pannier(stub.env, "--version")

    assert done.stdout == f"pannier version is {__version__}\n" and "0.0.1" in done.stderr


def test_list_imports_nothing_heavy(stub):
    imports = pannier(stub.env | {"PYTHONPROFILEIMPORTTIME": "1"}, "list").stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}

    assert "pannier.cli.client" in modules
    assert not modules & {"rich", "httpx", "prompt_toolkit", "numpy", "msgspec", "asyncio", "pannier.api"}


def test_help_lists_every_command_and_every_setting(stub):
    overview, of_serve = pannier(stub.env).stdout, pannier(stub.env, "help", "serve").stdout

    assert all(f"\n  {command} " in overview for command in ("serve", "run", "create", "plan", "worker", "doctor"))
    assert all(variable.name in of_serve for variable in Settings.variables().values())


def test_bad_setting_stops_serve_with_its_name(stub):
    assert pannier(stub.env | {"OLLAMA_MAX_QUEUE": "x"}, "serve", status=1).stderr.startswith("Error: OLLAMA_MAX_QUEUE")


def test_bash_completes_model_names_also_after_their_colon(stub):
    stub.replies["/api/tags"] = [{"models": [{"name": name} for name in ("qwen3:8b", "qwen3:4b", "gemma3:1b")]}]
    script = """
        eval "$(pannier completion bash)"
        for COMP_LINE in "pannier run q" "pannier rm gemma3:1b qwen3:8"; do
            COMP_POINT=${#COMP_LINE} COMPREPLY=()
            _pannier_whole_words pannier
            echo "${COMPREPLY[@]}"
        done
    """
    env = stub.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "qwen3:8b qwen3:4b\n8b\n"
