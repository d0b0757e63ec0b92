"""The real commands on real Ray: a head and two more machines. The tests run in order."""

import base64
import io
import math

import pytest
from PIL import Image

from tests.support import pretrained, tiny
from tests.support.answers import broken_answers
from tests.support.cluster import RayCluster
from tests.support.command import pannier
from tests.support.network import HEAD_IP, NoNetworkError
from tests.support.server import wait_until
from tests.support.streams import Stream

LENGTH = 400
GREEDY = {"temperature": 0, "num_ctx": 2048}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("model"), width=256, feed_forward=1024, context=2048)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, weights):
    env = {"PANNIER_THREADS": 1, "PANNIER_API_KEYS": "ann,bob", "PANNIER_ADMIN_KEYS": "admin"}
    pretrained.minilm()  # while there is still a network to download it from
    try:
        with RayCluster(tmp_path_factory.mktemp("cluster"), "--front-only", **env) as cluster:
            assert cluster.head.http.get("/health").status_code == 503
            cluster.join("a"), cluster.join("b")
            cluster.head.add("m", weights)
            cluster.head.wait_for("a", "b")
            yield cluster
    except NoNetworkError as error:
        pytest.skip(str(error))


def chat(head, content, model="m", key="admin", **message):
    body = {"model": model, "messages": [{"role": "user", "content": content, **message}], "stream": False}
    reply = head.http.post(
        "/api/chat", json=body | {"options": {"num_predict": 4}}, headers={"authorization": f"Bearer {key}"}
    )
    assert reply.status_code == 200, reply.text
    return reply.json()


def on_both_nodes(head):
    streams = [Stream(head, "m", f"Stream {n}: ", LENGTH, GREEDY) for n in range(2)]
    for stream in streams:
        stream.wait_for(1)
    return streams


def assert_whole(streams, weights):
    assert [stream.last().get("done_reason") for stream in streams] == ["length"] * 2
    assert broken_answers(weights, [(stream.body["prompt"], stream.text) for stream in streams], LENGTH) == 0


def test_a_node_serves_each_dialect_from_fetched_blobs_and_keys_share_no_cache(cluster):
    head, text = cluster.head, "The same long question. " * 8
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}

    assert len(head.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]) == 5
    assert len(head.http.post("/v1/messages", json=body).json()["content"][0]["text"]) == 5
    cached = [chat(head, text, key=key)["prompt_eval_cached_count"] for key in ("ann", "bob", "ann")]
    assert cached[:2] == [0, 0] and cached[2] > len(text)


def test_named_key_is_limited_and_counted_by_the_front(cluster):
    head = cluster.head
    key = head.http.post("/api/keys", json={"name": "cyd", "tokens_per_minute": 20}).json()["key"]

    first = chat(head, "A question that is longer than the key's limit.", key=key)
    second = head.http.post("/api/generate", json={"model": "m"}, headers={"authorization": f"Bearer {key}"})

    assert second.status_code == 429 and int(second.headers["retry-after"]) > 0
    (row,) = (each for each in head.http.get("/api/usage").json()["usage"] if each["key"] == "cyd")
    assert (row["prompt_tokens"], row["output_tokens"]) == (first["prompt_eval_count"], 4)


def test_images_and_embeddings_cross_to_a_node(cluster):
    head = cluster.head

    def look(colour):
        Image.new("RGB", (900, 900), colour).save(file := io.BytesIO(), "PNG")
        return chat(head, "What?", head.model("tiny-gemma3"), images=[base64.b64encode(file.getvalue()).decode()])

    red, blue, red_again = (look(colour)["prompt_eval_cached_count"] for colour in ("red", "blue", "red"))
    assert red_again > blue >= red

    reply = head.http.post("/api/embed", json={"model": head.model("minilm"), "input": ["cat", "kitten", "tax"]})
    cat, kitten, tax = reply.json()["embeddings"]
    assert math.sumprod(cat, kitten) > math.sumprod(cat, tax) + 0.2
    for name in ("tiny-gemma3", "minilm"):
        head.http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()


def test_busy_model_spreads_and_clients_that_leave_free_their_nodes(cluster):
    head = cluster.head
    streams = [Stream(head, "m", f"Stream {n}: ", -1, GREEDY, shift=True) for n in range(4)]
    wait_until(lambda: len(head.requests()) == 2, "the model to spread")
    for stream in streams:
        stream.leave()
    wait_until(lambda: head.requests() == {"a": 0, "b": 0}, "the requests to end")

    header, *rows = pannier(head.env | {"PANNIER_API_KEY": "ann"}, "ps").stdout.splitlines()
    assert header.split()[-1] == "NODE" and sorted(row.split()[-1] for row in rows) == ["a", "b"]
    assert 'pannier_running_requests{model="m:latest",node="b"} 0' in head.http.get("/metrics").text
    assert all(node["devices"] and node["models"] for node in head.http.get("/ui/state").json()["nodes"])


def test_wrong_token_is_refused(cluster):
    node = cluster.nodes["a"]
    with node.host.entered():
        done = pannier(node.env | {"PANNIER_CLUSTER_TOKEN": "x" * 32}, "cluster", "join", HEAD_IP, status=1)
    assert "refused the token" in done.stderr


def test_answers_go_on_when_a_cable_is_pulled_and_the_node_returns_with_it(cluster, weights):
    head, streams = cluster.head, on_both_nodes(cluster.head)
    cluster.nodes["a"].host.plug(plugged=False)
    wait_until(lambda: not head.nodes()["a"], "the node to be missed")
    cluster.nodes["a"].host.plug(plugged=True)

    assert_whole(streams, weights)
    assert head.resumed() == 1
    head.wait_for("a")


def test_answers_go_on_when_a_machine_is_killed(cluster, weights):
    streams = on_both_nodes(cluster.head)
    cluster.nodes["a"].kill()

    assert_whole(streams, weights)
    assert cluster.head.resumed() == 2
    assert "Node a: Lost, since its link failed" in cluster.head.log()


def test_draining_node_finishes_its_answers_and_leaves_no_process(cluster, weights):
    node, streams = cluster.nodes["b"], on_both_nodes(cluster.head)
    family = node.family()
    node.process.terminate()

    assert_whole(streams, weights)
    assert node.process.wait(60) == 0 and cluster.head.resumed() == 2
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), "Ray to end")
    wait_until(lambda: "Node b: Drained; 0 open" in cluster.head.log(), "the front to notice")


def test_nothing_tried_to_reach_beyond_the_cluster(cluster):
    assert [host.attempts_to_leave() for host in (cluster.network.head, *cluster.network.hosts)] == [0, 0, 0]
