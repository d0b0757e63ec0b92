"""The commands against the real server."""

import json
import os
import re
import shutil
import subprocess

import psutil
import pytest
from PIL import Image

from tests.support import scripted, tiny
from tests.support.command import Terminal, pannier
from tests.support.registry import Registry
from tests.support.server import Server, certificate, scratch_environment, wait_until

ANSWER = "Light scatters."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A GGUF that recites ANSWER, and its Modelfile as Notepad saves one."""
    folder = tmp_path_factory.mktemp("modelfile")
    weights = scripted.write(folder, ["Light", " scatters", "."], cues={"<pirate>": ["Arr", "r!"]})
    text = f"FROM ./{weights.name}\r\nSYSTEM Be brief.\r\nPARAMETER temperature 0.25\r\nPARAMETER mirostat 1\r\n"
    (folder / "Modelfile.txt").write_bytes(text.encode("utf-8-sig"))
    return folder


@pytest.fixture(scope="module")
def env(server, folder):
    created = pannier(server.env, "create", "cli-sky", cwd=folder)
    assert "mirostat" in created.stderr and created.stderr.endswith("success\n") and created.stdout == ""
    return server.env


def rows(table):
    return [re.split(r" {2,}", line.strip()) for line in table.splitlines()]


def test_life_of_a_model(env):
    assert pannier(env, "cp", "cli-sky", "cli-copy").stdout == "copied 'cli-sky' to 'cli-copy'\n"
    header, (name, digest, _, age) = rows(pannier(env, "ls", "CLI-CO").stdout)
    assert (header, name, len(digest), age[-4:]) == (["NAME", "ID", "SIZE", "MODIFIED"], "cli-copy:latest", 12, " ago")

    answered = pannier(env, "run", "cli-copy", "Why?", "--verbose", "--keepalive=-1s")
    assert answered.stdout == f"{ANSWER}\n\n" and "eval rate:" in answered.stderr
    _, (_, _, _, processor, context, until) = rows(pannier(env, "ps", "cli-").stdout)
    assert (processor, context, until) == ("100% CPU", "8192", "Forever")

    assert pannier(env, "stop", "cli-copy").stdout == ""
    wait_until(lambda: "cli-" not in pannier(env, "ps").stdout, "the model to be unloaded")
    removed = pannier(env, "rm", "cli-copy", "cli-copy", "cli-sky", status=1)
    assert removed.stdout == "deleted 'cli-copy'\n" and re.match("Error: .*not found", removed.stderr)
    assert "not found" in pannier(env, "stop", "cli-copy", status=1).stderr


def test_https_needs_a_trusted_certificate_and_the_key(tmp_path):
    tls = certificate(tmp_path)
    with Server(tmp_path, **tls, PANNIER_API_KEYS="sesame") as server:
        env = server.env | {"OLLAMA_HOST": server.url}
        assert "SSL_CERT_FILE" in pannier(env, "list", status=1).stderr
        assert "scheme" in pannier(server.env, "list", status=1).stderr
        env["SSL_CERT_FILE"] = str(tls["PANNIER_TLS_CERT"])
        assert "PANNIER_API_KEY" in pannier(env, "list", status=1).stderr
        assert pannier(env | {"PANNIER_API_KEY": "sesame"}, "list").stdout.startswith("NAME")


def test_pushed_model_is_pulled_by_run(env):
    with Registry() as registry:
        name = f"{registry.address}/team/sky"
        pannier(env, "cp", "cli-sky", name)
        assert f"pannier pull {name}" in pannier(env, "push", name, "--insecure").stdout
        pannier(env, "rm", name)

        answered = pannier(env, "run", name, "Why?", "--insecure")

        assert answered.stdout == f"{ANSWER}\n\n" and "pulling manifest" in answered.stderr
        pannier(env, "rm", name)
        assert "Error: " in pannier(env, "pull", f"{name}:absent", "--insecure", status=1).stderr


def test_show(env):
    lines = rows(pannier(env, "show", "cli-sky", "-v").stdout)

    assert all(row in lines for row in (["architecture", "llama"], ["temperature", "0.25"], ["llama.block_count", "1"]))
    assert any(row[:2] == ["output_norm.weight", "F32"] for row in lines)
    assert pannier(env, "show", "cli-sky", "--system").stdout == "Be brief."
    assert "together" in pannier(env, "show", "cli-sky", "--system", "--license", status=1).stderr


def test_chat_is_saved_and_loaded_again(env):
    with Terminal(env, "run", "cli-sky") as terminal:
        terminal.enter("Why?", ANSWER)
        terminal.enter("/set system <pirate>", "Set system message.")
        terminal.enter("/set parameter top_k 7", "Set parameter")
        assert "top_k" in terminal.enter("/show parameters", "7\n")
        terminal.enter("/save cli-pirate", "Created new model")
        terminal.enter("/load cli-absent", "not found")
        terminal.enter("/load cli-pirate", f">>> Why?\n{ANSWER}")
        terminal.enter("/list cli-p", "cli-pirate:latest")
        terminal.enter("Again?", "Arrr!")
    pannier(env, "rm", "cli-pirate")


def test_image_in_a_prompt_reaches_the_model(server, tmp_path):
    model = server.add("cli-eyes", tiny.write("gemma3", tmp_path), tiny.projector("gemma3", tmp_path))
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a b.png")
    (tmp_path / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_predict 1")
    pannier(server.env, "create", model, "-f", tmp_path / "Modelfile")

    def tokens(prompt):
        said = pannier(server.env, "run", model, prompt, "--verbose", "--keepalive=1s", cwd=tmp_path).stderr
        return int(re.search(r"prompt eval count: +(\d+)", said)[1])

    assert tokens("What is './a b.png'") > tokens("What is")
    pannier(server.env, "rm", model)


def test_embedding_model_prints_one_array(server):
    model = server.model("minilm")

    assert len(json.loads(pannier(server.env, "run", model, "--dimensions", "8", stdin="word " * 600).stdout)) == 8
    assert "Error: " in pannier(server.env, "run", model, "--truncate=false", stdin="word " * 600, status=1).stderr


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs the ollama program")
def test_ollamas_own_command_is_a_client_of_this_server(env, folder, tmp_path):
    def ollama(*args):
        done = subprocess.run(["ollama", *args], env=env, input="", capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "Modelfile").write_text(f"FROM {next(folder.glob('*.gguf'))}\nSYSTEM <pirate>\nPARAMETER top_k 7")
    ollama("create", "cli-theirs", "-f", tmp_path / "Modelfile")
    ollama("cp", "cli-theirs", "cli-too")

    assert ollama("run", "cli-theirs", "Why?").strip() == "Arrr!"
    assert rows(ollama("show", "cli-theirs"))[:4] == rows(pannier(env, "show", "cli-theirs").stdout)[:4]
    for command in ("list", "ps"):
        theirs, ours = ollama(command, "cli-t"), pannier(env, command, "cli-t").stdout
        assert "cli-theirs" in theirs and [row[:-1] for row in rows(theirs)] == [row[:-1] for row in rows(ours)]
    ollama("stop", "cli-theirs")
    assert "deleted 'cli-too'" in ollama("rm", "cli-theirs", "cli-too")


@pytest.fixture(scope="module")
def serverless(tmp_path_factory, folder):
    """An environment where nothing listens at OLLAMA_HOST, and whose store holds `sky`."""
    env = scratch_environment(tmp_path_factory.mktemp("serverless"))
    assert "starting a private one" in pannier(env, "create", "sky", cwd=folder).stderr
    return env


def test_private_server_answers_and_imports_nothing_from_the_users_folder(serverless, tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise SystemExit(1)")

    assert pannier(serverless, "run", "sky", "Why?", cwd=tmp_path).stdout == f"{ANSWER}\n\n"


def test_private_server_needs_its_key_outlives_ctrl_c_and_dies_with_a_killed_command(serverless):
    with Terminal(serverless, "run", "sky") as terminal:
        terminal.expect("Send a message")
        terminal.type("\x03")
        terminal.expect("Stopped.")
        terminal.enter("Why?", ANSWER)
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        (listener,) = (each for each in family[0].net_connections() if each.status == psutil.CONN_LISTEN)
        stranger = serverless | {"OLLAMA_HOST": f"{listener.laddr.ip}:{listener.laddr.port}"}

        assert "PANNIER_API_KEY" in pannier(stranger, "list", status=1).stderr
        assert listener.laddr.ip == "127.0.0.1" and len(family) >= 2

    wait_until(lambda: not any(map(is_alive, family)), "the server and its runners to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_private_server_that_cannot_start_says_why(serverless, tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise ImportError('a broken install')")
    path = os.pathsep.join(filter(None, [str(tmp_path), serverless.get("PYTHONPATH")]))

    failed = pannier(serverless | {"PYTHONPATH": path}, "list", status=1)

    assert "did not start: ImportError: a broken install" in failed.stderr
