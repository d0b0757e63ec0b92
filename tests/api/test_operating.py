"""The real server as an operator meets it: starting, keys, TLS, log, metrics, stopping."""

import hashlib
import json
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.server import Server, certificate, scratch_environment, wait_until

ANN, BOB = {"authorization": "Bearer key-of-ann"}, {"authorization": "Bearer key-of-bob"}


@pytest.fixture(scope="module")
def team(tmp_path_factory, agent_file):
    folder = tmp_path_factory.mktemp("team")
    keys = {"PANNIER_API_KEYS": "key-of-ann,key-of-bob", "PANNIER_ADMIN_KEYS": "key-of-root"}
    with Server(folder, OLLAMA_DEBUG=1, **keys, **certificate(folder)) as server:
        server.add("agent", agent_file)
        yield server


def ask(server, prompt, headers=ANN, **fields):
    body = {"model": "agent", "prompt": prompt, "stream": False} | fields
    return server.http.post("/api/generate", json=body, headers=headers)


def test_keys_are_checked_over_verified_tls(team):
    trust = ssl.create_default_context(cafile=team.env["PANNIER_TLS_CERT"])
    with httpx.Client(base_url=team.url, verify=trust, trust_env=False) as client:
        anonymous = client.post("/v1/messages", json={})
        assert (anonymous.status_code, anonymous.json()["error"]["type"]) == (401, "authentication_error")
        assert client.get("/metrics").status_code == 401
        assert client.request("DELETE", "/api/delete", json={"model": "agent"}, headers=ANN).status_code == 403
        assert client.get("/v1/models/agent", headers={"x-api-key": "key-of-bob"}).status_code == 200


def test_one_keys_prompt_is_not_cached_for_another(team):
    first, again, other = (ask(team, "Between us. " * 20, key).json() for key in (ANN, ANN, BOB))

    assert again["prompt_cached_count"] > 200
    assert other["prompt_cached_count"] == 0
    assert first["response"] == other["response"]


def test_log_has_a_line_per_request_and_no_prompt_answer_or_key_even_when_debugging(team):
    reply = ask(team, "my confidential words").json()
    ask(team, "my confidential words", format={"type": "confidential"})
    team.http.get("/a%0A2027-01-01%20INFO%20forged?confidential")

    wait_until(lambda: "GET /a%0A2027-01-01%20INFO%20forged 404" in team.log(), "the last line")
    assert f"model=agent:latest prompt={reply['prompt_eval_count']} " in team.log()
    assert not [word for word in ("confidential", "Hello there", "key-of") if word in team.log()]


def test_show_names_no_path_to_a_client_behind_a_proxy(team):
    local = team.http.post("/api/show", json={"model": "agent"})
    remote = team.http.post("/api/show", json={"model": "agent"}, headers={"x-forwarded-for": "192.0.2.1"})

    assert str(team.folder) in local.text
    assert (remote.status_code, str(team.folder) in remote.text) == (200, False)


def test_metrics_count_what_was_served_under_the_models_one_name(team):
    def scrape():
        families = text_string_to_metric_families(team.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        return {(each.name, *filter(None, each.labels.values())): each.value for each in samples}

    before = scrape()
    replies = [ask(team, "Count me", model=name).json() for name in ("agent", "AGENT:latest")]
    ask(team, "Count me", model="absent")
    after = scrape()

    def gain(*key):
        return after[key] - before.get(key, 0)

    anns = hashlib.sha256(b"key-of-ann").hexdigest()[:8], "agent:latest"
    assert gain("pannier_output_tokens_total", *anns) == sum(reply["eval_count"] for reply in replies)
    assert gain("pannier_cached_tokens_total", *anns) == sum(r["prompt_cached_count"] for r in replies) > 0
    assert gain("pannier_time_to_first_token_seconds_count", "agent:latest") == 2
    assert gain("pannier_requests_total", "/api/generate", "404") == 1
    planned, used = (after[f"pannier_memory_{kind}_bytes", "CPU", "agent:latest"] for kind in ("planned", "used"))
    assert planned >= used > 0
    assert not [key for key in after if "absent" in key or "AGENT:latest" in key]


def test_leaving_frees_the_real_model(server, tmp_path):
    model = server.add("endless", tiny.write("llama", tmp_path, context=2**17))

    def requests():
        return sum(row["requests"] for row in server.http.get("/api/ps").json()["models"] if "endless" in row["name"])

    text = json.dumps({"model": model, "prompt": "a", "stream": False}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = b"POST /api/generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(text)
        client.sendall(head + text)
        wait_until(requests, "the answer to begin")

    wait_until(lambda: not requests() and "POST /api/generate 499" in server.log(), "the answer to be dropped", 10)


def test_sigterm_lets_a_short_answer_finish_tells_an_endless_one_and_exits(tmp_path):
    with Server(tmp_path, PANNIER_DRAIN_TIMEOUT=2) as server:
        body = {"model": server.add("endless", tiny.write("llama", tmp_path, context=2**17)), "prompt": "a"}
        with (
            server.http.stream("POST", "/api/generate", json=body) as endless,
            server.http.stream("POST", "/api/generate", json=body | {"options": {"num_predict": 40}}) as short,
        ):
            server.process.terminate()
            endings = [json.loads(list(reply.iter_lines())[-1]) for reply in (short, endless)]

        assert server.process.wait(30) == 0
    assert endings[0]["eval_count"] == 40
    assert "shutting down" in endings[1]["error"]
    assert "Traceback" not in server.log()


def refusal(folder, **env):
    command = [sys.executable, "-m", "pannier", "serve"]
    ended = subprocess.run(command, env=scratch_environment(folder, **env), capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    return " ".join(ended.stderr.split())


def test_taken_port_is_named_with_the_remedy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in refusal(tmp_path, OLLAMA_HOST=f"127.0.0.1:{port}")


def test_certificate_that_is_none_stops_the_start(tmp_path):
    files = certificate(tmp_path)

    assert "give a PEM certificate" in refusal(tmp_path, **files | {"PANNIER_TLS_CERT": files["PANNIER_TLS_KEY"]})
