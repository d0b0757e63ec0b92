"""Two nodes against one, and nodes that fail: `python -m bench.cluster`. It needs root, for a network of its own."""

import argparse
import itertools
import json
import os
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil

from bench.soak import quietly
from pannier.cluster.prefixes import BLOCK_TOKENS, PrefixIndex, blocks
from pannier.cluster.routing import Candidate, route
from tests.support import pretrained, tiny
from tests.support.answers import broken_answers
from tests.support.cluster import RayCluster
from tests.support.network import NoNetworkError
from tests.support.server import wait_until
from tests.support.streams import Stream, generate

PLACES = "port desert library glacier market forest mine island tower farm castle river factory theatre cave school"
SYSTEM = "You are a storyteller. Write long, vivid paragraphs in plain English, and never stop to ask a question."
TURNS = (
    "Tell a long story that takes place in an old {}. It begins on a cold morning, when a stranger comes to look for "
    "something that was lost there many years ago.",
    "Go on, and describe in detail the people who live near the {} and what they think of the stranger.",
    "Now a storm reaches the {}. Describe at length what everybody does.",
    "Describe the next morning at the {}, and how the story ends.",
)
SOAK_TOKENS = 200
_SETTLE_S = 3.5  # for a runner to pack its weights


@contextmanager
def front_cpu(head):
    """Gives a list that holds, afterwards, the CPU seconds that the front's process took."""
    process, spent = psutil.Process(head.process.pid), []
    before = sum(process.cpu_times()[:2])
    yield spent
    spent.append(sum(process.cpu_times()[:2]) - before)


def spread(head, model):
    with ThreadPoolExecutor(6) as pool:
        while sum(row["name"].startswith(model) for row in head.http.get("/api/ps").json()["models"]) < 2:
            list(pool.map(lambda _: generate(head, model).raise_for_status(), range(6)))


def converse(head, key, place, answer_tokens):
    messages, replies = [{"role": "system", "content": SYSTEM}], []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn.format(place)})
        body = {"model": "chat", "messages": messages, "options": {"temperature": 0, "num_predict": answer_tokens}}
        with head.http.stream("POST", "/api/chat", json=body, headers={"authorization": f"Bearer {key}"}) as reply:
            chunks = list(map(json.loads, reply.iter_lines()))
        messages.append({"role": "assistant", "content": "".join(chunk["message"]["content"] for chunk in chunks)})
        replies.append(chunks[-1])
    return replies


def conversations(head, key, answer_tokens):
    """Each run has its own key, so that it finds nothing cached by the one before."""
    started = time.monotonic()
    with ThreadPoolExecutor(16) as pool, front_cpu(head) as cpu_s:
        chats = list(pool.map(lambda place: converse(head, key, place, answer_tokens), PLACES.split()))
    seconds, tokens = time.monotonic() - started, sum(reply["eval_count"] for chat in chats for reply in chat)
    hits = [
        later["prompt_eval_cached_count"] >= earlier["prompt_eval_count"]
        for chat in chats
        for earlier, later in itertools.pairwise(chat)
    ]
    return {
        "answer tokens": tokens,
        "answer tokens a second": round(tokens / seconds, 1),
        "share of later turns that hit their cache": round(sum(hits) / len(hits), 3),
        "front's CPU for a token, ms": round(1000 * cpu_s[0] / tokens, 3),
    }


def front_costs(head):
    with front_cpu(head) as idle_s:
        time.sleep(5)
    with front_cpu(head) as busy_s, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: generate(head, "tiny", f"{n}", 1).raise_for_status(), range(200)))
    chain, indexes = blocks("model", "", range(4096)), [PrefixIndex() for _ in range(100)]
    for number, index in enumerate(indexes):
        index.add(chain[:number])

    def choose():
        nodes = [Candidate(str(n), n % 9, "loaded", index.cached_tokens(chain)) for n, index in enumerate(indexes)]
        route(nodes, BLOCK_TOKENS * len(chain))

    return {
        "CPU for a request of one token, ms": round(1000 * busy_s[0] / 200, 2),
        "CPU while idle with two nodes, %": round(100 * idle_s[0] / 5, 1),
        "one choice among 100 nodes, ms": round(1000 * timeit.timeit(choose, number=200) / 200, 2),
    }


class TimedChunks(list):
    def __init__(self):
        self.times = []

    def append(self, chunk):
        self.times.append(time.monotonic())
        super().append(chunk)


class TimedStream(Stream):
    def start(self):
        self.chunks, self.started = TimedChunks(), time.monotonic()
        super().start()

    def longest_pause_s(self):
        return max(later - earlier for earlier, later in itertools.pairwise([self.started, *self.chunks.times]))


def soak(cluster, weights, faults):
    """Eight clients write without a break, while each node in turn is killed or frozen and then comes back."""
    head, streams, struck, finished = cluster.head, [], [], threading.Event()

    def client(number):
        for turn in itertools.takewhile(lambda _: not finished.is_set(), itertools.count()):
            streams.append(stream := TimedStream(head, "tiny", f"{number}-{turn}: ", SOAK_TOKENS, {"temperature": 0}))
            stream.last()

    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(client, range(8))
        try:
            for _, fault, name in zip(range(faults), itertools.cycle(["killed", "frozen"]), itertools.cycle("abba")):
                struck.append((fault, strike(head, cluster.nodes[name], fault)))
        finally:
            finished.set()
        list(clients)
    pauses, hit = Counter(), set()
    for (fault, moment), stream in itertools.product(struck, streams):
        if stream.started < moment < stream.chunks.times[-1]:
            hit.add(stream)
            pauses[fault] = max(pauses[fault], round(stream.longest_pause_s(), 2))
    with quietly():
        broken = broken_answers(weights, [(stream.body["prompt"], stream.text) for stream in hit], SOAK_TOKENS)
    return {
        "faults": Counter(fault for fault, _ in struck),
        "answers": len(streams),
        "failed or of the wrong length": sum(len(stream.text) != SOAK_TOKENS for stream in streams),
        "moved to another node": head.resumed(),
        "open at a fault, and checked token by token": len(hit),
        "of those, wrong": broken,
        "longest pause, s": pauses,
    }


def strike(head, node, fault):
    """Return when it was struck, once it serves again."""
    wait_until(lambda: len(open_on := head.requests()) == 2 and min(open_on.values()), "both nodes to be busy")
    node.kill() if fault == "killed" else node.freeze()
    moment = time.monotonic()
    wait_until(lambda: not head.nodes()[node.name], "the node to be missed")
    time.sleep(1)  # a machine that starts up would slow the answers that resume
    node.start() if fault == "killed" else node.thaw()
    head.wait_for(node.name)
    return moment


def one_then_two(cluster, round_number, answer_tokens):
    """Node b is absent at first, and there at the end."""
    head = cluster.head
    one = conversations(head, f"one-{round_number}", answer_tokens)
    cluster.nodes["b"].start()
    head.wait_for("b")
    spread(head, "chat")
    time.sleep(_SETTLE_S)
    two = conversations(head, f"two-{round_number}", answer_tokens)
    ratio = round(two["answer tokens a second"] / one["answer tokens a second"], 2)
    return {"one node": one, "two nodes": two, "ratio": ratio}


def run(folder, model, answer_tokens, faults, rounds):
    first_core, second_core = sorted(os.sched_getaffinity(0))[:2]
    weights = tiny.write("llama", folder, width=256, feed_forward=1024, context=2048)
    keys = ",".join(f"{nodes}-{number}" for nodes in ("one", "two") for number in range(rounds))
    env = {"PANNIER_THREADS": 1, "PANNIER_API_KEYS": keys, "PANNIER_ADMIN_KEYS": "admin"}
    model = model or pretrained.smollm2()
    with RayCluster(folder, "--front-only", **env) as cluster:
        head, report = cluster.head, {"model": model.name, "rounds": []}
        cluster.join("a", {first_core}), cluster.join("b", {second_core})
        head.add("chat", model), head.add("tiny", weights)
        head.wait_for("a", "b")
        for number in range(rounds):
            cluster.nodes["b"].kill()
            wait_until(lambda: not head.nodes()["b"], "the node to be missed")
            generate(head, "chat").raise_for_status()
            time.sleep(_SETTLE_S)
            report["rounds"].append(one_then_two(cluster, number, answer_tokens))
        report["median ratio"] = median(each["ratio"] for each in report["rounds"])
        head.http.post("/api/generate", json={"model": "chat", "keep_alive": 0}).raise_for_status()
        spread(head, "tiny")
        report["front"] = front_costs(head)
        report["soak"] = soak(cluster, weights, faults)
        hosts = cluster.network.head, *cluster.network.hosts
        return report | {"attempts to reach beyond the cluster": sum(host.attempts_to_leave() for host in hosts)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF for the conversations; the default is SmolLM2-135M")
    parser.add_argument("--answer-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", type=int, default=6)
    parser.add_argument("--folder", type=Path, help="keep the logs and files here")
    options = vars(parser.parse_args())
    try:
        with tempfile.TemporaryDirectory() as scratch:
            report = run(**options | {"folder": options["folder"] or Path(scratch)})
    except NoNetworkError as error:
        return f"skipped: {error}"
    print(json.dumps(report, indent=2))
    lost = report["soak"]["failed or of the wrong length"] or report["soak"]["of those, wrong"]
    return "the soak lost text" if lost else None


if __name__ == "__main__":
    sys.exit(main())
