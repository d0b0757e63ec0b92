"""The service on Linux and macOS, with scripts in the place of systemctl and launchctl."""

import os
import plistlib
import shutil
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from pannier.errors import PannierError
from pannier.service import launchd, systemd
from tests.support.command import pannier
from tests.support.server import scratch_environment

KEY = "s3cret$HOME%h"
# It starts the unit's command as systemd would: elsewhere, and with none of the caller's settings.
SYSTEMCTL = f"""#!{sys.executable}
import os, pathlib, re, shlex, subprocess, sys, psutil
home, verb = pathlib.Path.home(), sys.argv[2]
link, pid = home / "enabled", home / "pid"
if verb == "enable" and not link.exists():
    link.symlink_to(sys.argv[3])
if verb == "disable":
    link.unlink()
if verb in ("stop", "restart") and pid.exists():
    server = psutil.Process(int(pid.read_text()))
    server.terminate()
    while server.is_running() and server.status() != "zombie": pass
    pid.unlink()
if verb == "restart":
    command = shlex.split(re.search("^ExecStart=:(.*)", link.read_text(), re.M)[1])
    env = {{k: v for k, v in os.environ.items() if not k.startswith(("OLLAMA_", "PANNIER_"))}}
    with open(home / "journal", "w") as log:
        pid.write_text(str(subprocess.Popen(command, env=env, cwd="/", stdout=log, stderr=log).pid))
if verb == "is-active":
    print("active") if pid.exists() else sys.exit(3)
"""


def tool(folder, name, script):
    (folder / name).write_text(script)
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
def env(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the command would use this system's real manager")
    (home := tmp_path / "home").mkdir()
    path = tool(tmp_path, "systemctl", SYSTEMCTL)
    yield scratch_environment(tmp_path, PATH=path, XDG_CONFIG_HOME=home / "config", PANNIER_API_KEYS=KEY)
    if (home / "pid").exists():
        psutil.Process(int((home / "pid").read_text())).kill()


def test_service_has_the_settings_of_the_shell_that_installed_it_until_it_is_removed(env, tmp_path):
    def tags(key):
        return httpx.get(f"http://{env['OLLAMA_HOST']}/api/tags", headers={"x-api-key": key}, trust_env=False)

    shown = pannier(env, "service", "install").stdout + pannier(env, "service", "status").stdout

    assert (tags(KEY).status_code, tags("another").status_code) == (200, 401)
    assert "PANNIER_API_KEYS" in shown and "s3cret" not in shown + (tmp_path / "home/enabled").read_text()

    del env["PANNIER_API_KEYS"]
    assert "does not set PANNIER_API_KEYS" in pannier(env, "service", "install").stderr
    assert tags("another").status_code == 200

    pannier(env, "service", "uninstall")
    assert "not installed" in pannier(env, "service", "status", status=1).stdout
    assert list((tmp_path / "home/config/pannier").iterdir()) == []
    with pytest.raises(httpx.ConnectError):
        tags(KEY)


def test_install_that_cannot_work_leaves_nothing_behind(env, tmp_path):
    def refusal(**changes):
        return pannier(env | changes, "service", "install", status=1).stderr

    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "already in use" in refusal(OLLAMA_HOST=f"127.0.0.1:{other.getsockname()[1]}")
    assert "without a key" in refusal(OLLAMA_HOST="0.0.0.0", PANNIER_API_KEYS="")
    tool(tmp_path, "systemctl", "#!/bin/sh\necho 'Failed to connect to bus' >&2; exit 1")
    assert "(Failed to connect to bus); log in" in refusal()
    assert list((tmp_path / "home/config/pannier").iterdir()) == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_a_program_whose_path_looks_like_its_own_syntax(tmp_path):
    (program := tmp_path / "caf\xe9 100%h $HOME ; x").symlink_to(sys.executable)
    (unit := tmp_path / "pannier.service").write_text(systemd.unit([str(program), "a\nExecStop=/absent", "\"'\\"]))
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}

    done = subprocess.run(["systemd-analyze", "--user", "verify", unit], env=env, capture_output=True, text=True)

    assert done.returncode == 0 and "pannier" not in done.stderr, done.stderr


def test_launch_agent_replaces_the_loaded_one_and_is_not_kept_if_launchd_refuses_it(tmp_path, monkeypatch):
    script = '#!/bin/sh\necho "$1" >>"$HOME/calls"; [ "$1" != print ] && [ ! -e "$HOME/refuse" ]'
    monkeypatch.setenv("PATH", tool(tmp_path, "launchctl", script))
    monkeypatch.setenv("HOME", str(tmp_path))
    manager, settings = launchd.Launchd(), tmp_path / "<a & b>.json"

    manager.install(settings)

    (path,) = (tmp_path / "Library/LaunchAgents").iterdir()
    agent = plistlib.loads(path.read_bytes())
    assert agent["ProgramArguments"][-3:] == ["service", "run", str(settings)] and agent["Label"] == path.stem
    assert (tmp_path / "calls").read_text().split() == ["bootout", "print", "enable", "bootstrap"]

    manager.uninstall()
    (tmp_path / "refuse").touch()
    with pytest.raises(PannierError, match="own screen"):
        manager.install(settings)
    assert not manager.is_installed()
