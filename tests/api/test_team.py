"""A real server that people share, through the command and the official clients."""

import http.client
import json
from contextlib import closing, contextmanager

import anthropic
import ollama
import openai
import pytest

from tests.support import tiny
from tests.support.command import pannier
from tests.support.server import Server, wait_until

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def team(tmp_path_factory, agent_file):
    folder = tmp_path_factory.mktemp("team")
    with Server(folder, PANNIER_ADMIN_KEYS="key-of-root") as server:
        server.add("agent", agent_file)
        server.add("endless", tiny.write("llama", folder, context=2**17))
        server.env |= {"PANNIER_API_KEY": "key-of-root"}
        yield server


def new_key(server, name, **terms):
    return server.http.post("/api/keys", json={"name": name, **terms}).raise_for_status().json()["key"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def ask(server, key, **fields):
    body = {"model": "agent", "prompt": "hello", "stream": False} | fields
    return server.http.post("/api/generate", json=body, headers=bearer(key))


@contextmanager
def endless(server, key):
    """The lines of an answer that has begun."""
    body = {"model": "endless", "prompt": "a"}
    with server.http.stream("POST", "/api/generate", json=body, headers=bearer(key)) as reply:
        yield reply.raise_for_status().iter_lines()


def clients(server, key):
    return (
        ollama.Client(server.url, headers=bearer(key)),
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0),
        anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0),
    )


def usage(server, name):
    return [row for row in server.http.get("/api/usage").json()["usage"] if row["key"] == name]


def gauge(server, name):
    lines = server.http.get("/metrics/load", headers=bearer("none")).text.splitlines()
    return float(next(line for line in lines if line.startswith(f"vllm:{name} ")).split()[1])


def test_commands_add_change_list_and_remove_a_key_and_only_its_hash_is_kept(team):
    (key,) = pannier(team.env, "keys", "add", "Zoë", "--priority", "batch", "--parallel", 2).stdout.splitlines()
    reply = ask(team, key).json()
    pannier(team.env, "keys", "set", "zoë", "--answer-tokens", 64)
    listed = pannier(team.env, "keys", "list").stdout
    own = pannier(team.env | {"PANNIER_API_KEY": key}, "usage", "--by", "key,model").stdout
    assert team.http.delete(f"/api/keys/{key}").status_code == 404
    pannier(team.env, "keys", "rm", "Zoë")

    assert listed.splitlines()[-1].split()[:6] == ["Zoë", "user", "batch", "2", "-", "64"]
    counts = [str(reply["prompt_eval_count"]), "0", str(reply["eval_count"])]
    assert [line.split() for line in own.splitlines()[1:]] == [["Zoë", "agent:latest", "1", "0", *counts]]
    assert ask(team, key).status_code == ask(team, "none").status_code == 401
    assert "key=Zoë model=agent:latest" in team.log()
    kept = b"".join(path.read_bytes() for path in (team.folder / "state").iterdir()) + team.log().encode()
    assert key.encode() not in kept and b"hello" not in kept


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"name": "a", "paralel": 1}, 400, "paralel"),
        ({"name": "a", "parallel": -1}, 400, "at least 0"),
        ({"name": "a", "priority": "high"}, 400, "batch, interactive"),
        ({"name": "a b"}, 400, "1 to 64 letters"),
        ({}, 400, "has no `name`"),
    ],
)
def test_bad_key_is_refused_with_the_cause(team, body, status, cause):
    reply = team.http.post("/api/keys", json=body)

    assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text


def test_each_client_is_refused_in_its_own_way_at_the_parallel_limit(team):
    key = new_key(team, "one-at-a-time", parallel=1)
    ol, oa, an = clients(team, key)
    with endless(team, key):
        with pytest.raises(ollama.ResponseError, match=r"1 request.* 429"):
            ol.chat("agent", HELLO)
        with pytest.raises(openai.RateLimitError) as by_openai:
            oa.responses.create(model="agent", input="hello", stream=True)
        with pytest.raises(anthropic.RateLimitError) as by_anthropic:
            an.messages.create(model="agent", messages=HELLO, max_tokens=9, stream=True)

    assert (by_openai.value.code, by_anthropic.value.body["error"]["type"]) == (
        "rate_limit_exceeded",
        "rate_limit_error",
    )
    assert [each.value.response.headers["retry-after"] for each in (by_openai, by_anthropic)] == ["1", "1"]
    wait_until(lambda: usage(team, "one-at-a-time"), "the answer to be dropped")
    assert [ask(team, key).status_code for _ in range(5)] == [200] * 5


def test_tokens_of_a_cancelled_answer_are_counted_and_charged(team):
    key = new_key(team, "leaver", tokens_per_minute=20)
    with endless(team, key) as lines:
        for _ in range(60):
            next(lines)
    (row,) = wait_until(lambda: usage(team, "leaver"), "the answer to be dropped")
    refusal = ask(team, key)

    assert row["unfinished"] == 1 and row["output_tokens"] >= 60
    series = f'pannier_output_tokens_total{{key="leaver",model="endless:latest"}} {row["output_tokens"]}.0'
    assert series in team.http.get("/metrics").text
    assert refusal.status_code == 429 and int(refusal.headers["retry-after"]) > 60


def test_tokens_of_a_cancelled_embedding_are_counted(team):
    key = new_key(team, "indexer")
    body = json.dumps({"model": team.model("minilm"), "input": ["cat " * 200] * 1000})
    with closing(http.client.HTTPConnection("127.0.0.1", team.port)) as connection:
        connection.request("POST", "/api/embed", body, bearer(key))
        wait_until(lambda: "202000" in team.http.get("/ui/state").text, "the passages to be counted")
    (row,) = wait_until(lambda: usage(team, "indexer"), "the request to be dropped")

    assert (row["unfinished"], row["prompt_tokens"]) == (1, 202_000)


def test_answer_limit_refuses_a_request_for_more_and_ends_one_that_names_no_length(team):
    ol, oa, an = clients(team, new_key(team, "brief", answer_tokens=2))

    with pytest.raises(openai.BadRequestError, match="limit is 2"):
        oa.chat.completions.create(model="agent", messages=HELLO, max_completion_tokens=3)
    with pytest.raises(anthropic.BadRequestError, match="limit is 2"):
        an.messages.create(model="agent", messages=HELLO, max_tokens=3, stream=True)
    reply = ol.chat("agent", HELLO, options={"num_predict": -1})
    assert (reply.done_reason, reply.eval_count) == ("length", 2)


def test_removing_a_key_ends_its_answer_and_no_other(team):
    _, oa, _ = clients(team, new_key(team, "gone"))
    with endless(team, "key-of-root") as other:
        stream = oa.chat.completions.create(model="endless", messages=HELLO, stream=True)
        next(stream)
        team.http.delete("/api/keys/gone").raise_for_status()
        with pytest.raises(openai.APIError, match='"gone" was removed'):
            list(stream)

        assert gauge(team, "num_requests_running") == 1 and 0 < gauge(team, "kv_cache_usage_perc") < 1
        assert "error" not in json.loads(next(other))
    assert usage(team, "gone")[0]["output_tokens"] > 0
    wait_until(lambda: gauge(team, "kv_cache_usage_perc") == 0, "the cache to be free")


def test_batch_answer_stands_still_while_a_person_is_answered(team):
    def batch_tokens():
        return team.http.get("/ui/state").json()["requests"][0]["output"]

    wait_until(lambda: not gauge(team, "num_requests_running"), "earlier answers to end")
    with endless(team, new_key(team, "nightly", priority="batch")):
        with endless(team, "key-of-root") as person:
            paused_at = batch_tokens()
            for _ in range(300):
                next(person)
            assert batch_tokens() == paused_at
        wait_until(lambda: batch_tokens() > paused_at, "the batch answer to go on")


def test_only_an_admin_unloads_or_reloads_a_model_that_others_use(team):
    def pids():
        return [row["pid"] for row in team.http.get("/api/ps").json()["models"] if row["name"] == "agent:latest"]

    ann, bob = new_key(team, "ann"), new_key(team, "bob")
    ask(team, ann)
    before = pids()

    assert ask(team, bob, prompt="", keep_alive=0).status_code == 403
    assert ask(team, bob, keep_alive=0, options={"num_batch": 64}).json()["response"].startswith("Hello")
    assert pids() == before != []
    assert ask(team, "key-of-root", prompt="", keep_alive=0).json()["done_reason"] == "unload"
    ask(team, bob)
    assert ask(team, bob, prompt="", keep_alive=0).json()["done_reason"] == "unload"
    assert pids() == []
