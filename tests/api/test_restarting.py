"""What outlives a restart, and what needs none: keys, usage, the port, certificates and models' settings."""

import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import httpx

from pannier.api import listeners
from tests.support.command import PANNIER, Terminal
from tests.support.server import Server, certificate, scratch_environment, wait_until

# What systemd does between its fork and its exec.
ACTIVATE = """import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execve(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": "1"})"""


@contextmanager
def activated(listener, env):
    command = [sys.executable, "-c", ACTIVATE, str(listener.fileno()), *PANNIER, "serve"]
    with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.terminate()
            server.communicate()


def test_restart_under_socket_activation_fails_no_request_and_keeps_the_keys(tmp_path):
    env = scratch_environment(tmp_path, OLLAMA_HOST="0.0.0.0")  # it would need a key, but the socket's address counts
    done, statuses = Event(), []

    def keep_asking(url, key, connection):
        with httpx.Client(headers={"x-api-key": key, "connection": connection}, trust_env=False, timeout=60) as client:
            while not done.wait(0.005):
                statuses.append(client.get(f"{url}/api/tags").status_code)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with activated(listener, env) as first:
                added = httpx.post(f"{url}/api/keys", json={"name": "me", "admin": True}, timeout=60, trust_env=False)
                askers = [pool.submit(keep_asking, url, added.json()["key"], each) for each in ("close", "keep-alive")]
                wait_until(lambda: len(statuses) > 10, "the first server's answers")
            with activated(listener, env):
                count = len(statuses)
                wait_until(lambda: len(statuses) > count + 10, "the second server's answers")
                done.set()
                assert [each.result() for each in askers] == [None, None]
                assert httpx.get(f"{url}/api/tags", trust_env=False).status_code == 401
        finally:
            done.set()

    assert (first.returncode, set(statuses)) == (0, {200})


def test_widest_inherited_socket_decides_whether_a_key_is_needed():
    bound = [SimpleNamespace(getsockname=lambda host=host: (host, 11434)) for host in ("127.0.0.1", "::", "::1")]

    assert listeners.widest_address(bound).host == "::"


def test_sighup_renews_certificate_and_settings_and_a_restart_loads_models_and_keeps_usage(tmp_path, agent_file):
    def loaded():
        return [(row["expires_at"] > "2200", row["pid"]) for row in server.http.get("/api/ps").json()["models"]]

    def presented():
        return ssl.get_server_certificate(("127.0.0.1", server.port))

    def hang_up(words):
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: words in server.log(), words)

    (settings := tmp_path / "models.toml").write_text('["agent"]\npinned = true\nparallel = 2')
    files = certificate(tmp_path)
    with Server(tmp_path, PANNIER_MODEL_SETTINGS=settings, **files) as server:
        server.http.post("/api/generate", json={"model": server.add("agent", agent_file), "prompt": "hello"})
        old = presented()
        ((pinned, pid),) = loaded()

        settings.write_text("[agent")
        files["PANNIER_TLS_CERT"].write_text("")
        hang_up("settings stay as they were")
        assert (presented(), loaded()) == (old, [(True, pid)]) and pinned

        settings.write_text('["agent"]\nparallel = 3')
        certificate(tmp_path)
        hang_up("Reloaded the settings")
        assert presented() == files["PANNIER_TLS_CERT"].read_text() != old
        ((pinned, _),) = wait_until(lambda: [row for row in loaded() if row[1] != pid], "the model to be loaded anew")
        assert not pinned
        server.http.post("/api/generate", json={"model": "agent", "prompt": "hello"})

    with Server(tmp_path, PANNIER_PRELOAD="absent, agent") as server:
        wait_until(lambda: server.http.get("/health").is_success, "the server to be ready")
        assert [kept for kept, _ in loaded()] == [True]
        assert "Could not load absent" in server.log()
        assert sum(row["requests"] for row in server.http.get("/api/usage").json()["usage"]) == 2


def test_closing_its_terminal_still_stops_the_server(tmp_path):
    with Terminal(scratch_environment(tmp_path), "serve") as terminal:
        terminal.expect("is listening")
        terminal.process.send_signal(signal.SIGHUP)
        terminal.expect("Reloaded")
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), terminal._master)

        terminal.process.wait(30)
