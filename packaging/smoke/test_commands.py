"""What a user types."""

import json

from tests.support import tiny
from tests.support.server import Server, scratch_environment, wait_until
from tests.support.streams import generate, loaded
from tests.support.workers import Worker


def test_pull_run_and_remove_while_loaded(server, registry, pannier, weights):
    name = registry.add("library/tiny:latest", model=weights.read_bytes(), params=b'{"num_predict": 20}')
    server.http.request("DELETE", "/api/delete", json={"model": "m"}).raise_for_status()
    registry.faults = ["cut"]

    pannier(server.env, "pull", "--insecure", name)

    assert name in pannier(server.env, "list")
    assert len(pannier(server.env, "run", name, "Hello").rstrip("\n")) == 20
    assert name in pannier(server.env, "ps")

    pannier(server.env, "rm", name)
    assert name not in pannier(server.env, "list") and not loaded(server)
    assert list((server.folder / "models/blobs").glob("sha256-*")) == []


def test_create_quantise_and_run_with_no_server(folder, pannier, weights):
    folder.mkdir()
    env, system = scratch_environment(folder), "Gr\xfc\xdfe \u4f60\u597d"
    lines = [f"FROM {weights}", f"SYSTEM {system}", "PARAMETER num_predict 20"]
    (folder / "Modelfile").write_bytes("\r\n".join(lines).encode())

    pannier(env, "create", "small", "-q", "Q8_0", cwd=folder)

    assert pannier(env, "show", "small", "--system").strip() == system
    assert len(pannier(env, "run", "small", stdin=system).rstrip("\n")) == 20


def test_model_can_be_made_again_from_the_file_that_it_is_running_from(server, weights):
    generate(server, "m").raise_for_status()

    server.add("m", weights, system="Another.")

    generate(server, "m").raise_for_status()


def test_prompt_is_not_expanded_and_a_template_can_write_the_day(server, pannier):
    template = "{{ strftime_now('%-d') and messages[0].content }}"
    server.add("plain", tiny.write("llama", server.folder, template=template), parameters={"num_predict": 1})

    pannier(server.env, "run", "plain", "%PATH%")

    wait_until(lambda: "model=plain:latest prompt=6 " in server.log(), "a prompt of six bytes in the log", 5)


def test_doctor_and_plan(server, pannier):
    assert "is running" in pannier(server.env, "doctor")

    plan = json.loads(pannier(server.env, "plan", "m", "--json", "--devices", "2GiB"))

    assert plan["fits"] and plan["devices"][0]["layers"] == 5


def test_model_runs_on_a_worker(folder, weights):
    with Worker("300MiB") as worker, Server(folder, PANNIER_WORKERS=worker.address) as server:
        generate(server, server.add("m", weights)).raise_for_status()

        assert loaded(server)["m"]["plan"]["devices"][0]["layers"] == 5


def test_second_server_names_the_port_that_is_taken(server, pannier):
    assert "already in use" in pannier(server.env, "serve", status=1)
