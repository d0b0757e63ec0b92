"""Has real coding agents read a file through `pannier launch`. See docs/agents.md."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

from tests.api.conftest import TEMPLATE
from tests.support import scripted
from tests.support.server import Server

SECRET = "marmalade"
TASK = "Run the shell command `cat note.txt`."
SHELL = {"command": "cat note.txt", "description": "Read the note"}
# Shorter than a real model takes over the first prompt, so Codex must count the heartbeats.
IMPATIENT = "model_providers.pannier.stream_idle_timeout_ms=11000"
# Each agent's arguments for one task, and the call that the scripted model makes.
RUNS = {
    "codex": (
        ["exec", "-c", IMPATIENT, "--skip-git-repo-check", "-s", "danger-full-access", TASK],
        "exec_command",
        {"cmd": "cat note.txt"},
    ),
    "opencode": (["run", "--title", "check", TASK], "bash", SHELL),
    "claude": (["--allowedTools", "Bash", "-p", TASK], "Bash", SHELL),
    "copilot": (["--allow-all-tools", "-p", TASK], "bash", SHELL),
}
# A small model on a CPU gets a short prompt and one tool, by each agent's own settings.
BRIEF = "You are a coding agent. Use the tools to do what the user asks, then answer in one sentence."
CODEX_CONFIG = """\
model_instructions_file = "brief.md"
include_permissions_instructions = false
include_environment_context = false
skills.include_instructions = false
tools.experimental_request_user_input.enabled = false
features.goals = false
agents.enabled = false
"""
OPENCODE_CONFIG = {"agent": {"build": {"prompt": BRIEF}}, "permission": {"*": "deny", "bash": "allow"}}
SHORT_PROMPTS = {
    ".codex/brief.md": BRIEF,
    ".codex/config.toml": CODEX_CONFIG,
    ".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG),
}


def scripted_model(server, agent):
    """It calls the agent's shell, and names the secret only once that is in its prompt."""
    _, tool, arguments = RUNS[agent]
    call = ["<tool_call>", f"\n{json.dumps({'name': tool, 'arguments': arguments})}\n", "</tool_call>"]
    cues = {SECRET: ["The word is", f" {SECRET}."]}
    special = ["<tool_call>", "</tool_call>"]
    weights = scripted.write(
        server.folder, ["Reading.", *call], cues=cues, special=special, template=TEMPLATE, context=2**17
    )
    return server.add(f"scripted-{agent}", weights)


def check(server, agent, model, folder, files):
    home, work = folder / "home", folder / "work"
    for path, text in (
        {work / "note.txt": f"{SECRET}\n"} | {home / name: text for name, text in files.items()}
    ).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    home.mkdir(exist_ok=True)
    env = {name: server.env[name] for name in ("PATH", "PYTHONPATH", "OLLAMA_HOST") if name in server.env}
    command = [sys.executable, "-m", "pannier", "launch", agent, "--model", model, "--", *RUNS[agent][0]]
    logged, started = len(server.log()), time.monotonic()
    done = subprocess.run(
        command,
        cwd=work,
        env=env | {"HOME": str(home)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
    )
    passed = done.returncode == 0 and SECRET in done.stdout
    print(done.stdout, server.log()[logged:], sep="\n")
    print(f"{agent}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
    return passed


@click.command()
@click.argument("agents", nargs=-1, required=True, type=click.Choice(list(RUNS)))
@click.option("--gguf", type=click.Path(exists=True), help="A real model, in place of the scripted one.")
def main(agents, gguf):
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        raise click.ClickException("agents call out; run this in a network namespace that has only loopback")
    # Codex refuses a home in the system's temporary folder.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Server(Path(folder, "server")) as server:
        real = gguf and server.add("real", gguf, parameters={"temperature": 0, "num_predict": 200})
        files = SHORT_PROMPTS if real else {}
        results = [
            check(server, each, real or scripted_model(server, each), Path(folder, each), files) for each in agents
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
