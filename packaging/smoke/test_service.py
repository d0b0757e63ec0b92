"""`pannier service` with this system's real manager."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.server import free_port, wait_until

KEY = "s3cret%PATH%$HOME&"


@pytest.fixture
def env(request, folder, pannier):
    if not request.config.getoption("--service"):
        pytest.skip("it changes the user's services; pass --service")
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "PANNIER_API_KEYS": KEY}
    env |= {"OLLAMA_MODELS": str(folder / "models"), "PANNIER_CACHE": str(folder / "cache")}
    env |= {"PANNIER_STATE": str(folder / "state")}
    assert "not installed" in pannier(env, "service", "status", status=1), "this would replace your own service"
    yield env
    pannier(env, "service", "uninstall")


def status(env, key=KEY):
    with suppress(httpx.TransportError):
        return httpx.get(
            f"http://{env['OLLAMA_HOST']}/api/tags", headers={"x-api-key": key}, trust_env=False
        ).status_code
    return None


def servers():
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if " -m pannier service run " in " ".join(each.info["cmdline"] or ())]


def test_service_starts_with_its_key_comes_back_after_a_crash_and_is_removed(env, pannier):
    for _ in range(2):
        pannier(env, "service", "install")
    assert (status(env), status(env, "another")) == (200, 401)
    assert "running" in pannier(env, "service", "status")

    crashed = max(servers(), key=lambda process: process.memory_info().rss)
    crashed.kill()
    wait_until(lambda: not crashed.is_running() and status(env) == 200, "the server to come back")

    pannier(env, "service", "uninstall")
    assert status(env) is None and not servers()


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere the manager itself starts the service")
def test_run_entry_starts_the_server_without_the_shells_settings(env, pannier):
    import winreg

    from pannier.service.windows import RUN_KEY

    pannier(env, "service", "install")
    with winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
        entry = winreg.QueryValueEx(key, "Pannier")[0]
    next(parent for parent in servers()[0].parents() if parent.cmdline()[-1] == "supervise").kill()
    wait_until(lambda: not servers(), "the server to end with its supervisor")
    assert "stopped" in pannier(env, "service", "status", status=1)

    subprocess.Popen(entry)

    wait_until(lambda: status(env) == 200, "the server to start")
    assert "s3cret" not in entry and status(env, "another") == 401
