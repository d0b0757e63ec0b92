"""Workloads beyond the table. Each check starts its own servers and gives its finding as a phrase."""

import base64
import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median

from PIL import Image, ImageDraw

from bench import step_share, table, workloads
from bench.contenders import LlamaServer, Pannier
from bench.texts import Texts
from pannier.devices.cores import thread_count
from tests.support import pretrained, tiny
from tests.support.streams import loaded
from tests.support.workers import Worker

SCHEMA = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
        "required": ["name", "age", "story"],
        "additionalProperties": False,
    },
}


class Lab:
    def __init__(self, folder, llama_server, seed, rounds):
        self.folder, self._llama_server, self._seed, self._rounds = folder, llama_server, seed, rounds
        folder.mkdir()

    def texts(self, label="", **options):
        return Texts(f"{self._seed} {self.folder.name} {label}", **options)

    @contextmanager
    def pannier(self, *files, **env):
        folder = self.folder / str(len(list(self.folder.iterdir())))
        with Pannier("Pannier", folder, {"chat": files or [pretrained.smollm2()]}, **env) as server:
            server.chat("Hello.", 2)
            server.rest()
            yield server

    def peer(self, files, *flags):
        folder = self.folder / f"peer {len(list(self.folder.iterdir()))}"
        return LlamaServer("llama-server", folder, files, self._llama_server, flags)

    def versus(self, measure, *files, **text_options):
        with self.pannier(*files) as ours, self.peer(ours.models) as peer:
            return self.compare(measure, ours, peer, **text_options)

    def compare(self, measure, ours, peer, **text_options):
        """The two servers take turns at `measure`, with the same texts. Our median time, and that of the ratios."""

        def workload(server, texts):
            return measure(server, texts), []

        workload.__name__ = self.folder.name
        rounds = table.measure(workload, [ours, peer], lambda n: self.texts(n, **text_options), self._rounds)
        seconds, ratios = table.row(rounds)
        return f"{seconds:.2f} s; llama-server {ratios['llama-server']:.2f}x that"


def longest_gap(lab):
    """Longest gap in a stream while a 4,000-token prompt arrives"""

    def measure(server, texts):
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(server.chat, texts.story(), 300, logit_bias={"2": -100})
            time.sleep(0.5)
            server.chat(texts.document(4000), 1)
            return stream.result().longest_gap_s

    return lab.versus(measure)


def agent_loop(lab):
    """20-turn agent loop, on generated models"""

    shares = {}

    def measure(server, texts):
        started, read = time.perf_counter(), 0
        messages = [{"role": "user", "content": texts.document(1000)}]
        for _ in range(20):
            timing = server.chat(messages, 16)
            read += timing.usage["prompt_tokens"] - timing.usage["prompt_tokens_details"]["cached_tokens"]
            messages += [{"role": "assistant", "content": timing.text}, {"role": "user", "content": texts.document(40)}]
        shares[server.name] = read / timing.usage["prompt_tokens"]
        return time.perf_counter() - started

    findings = []
    for kind, arch in ("plain", "llama"), ("hybrid", "qwen35"), ("sliding-window", "gemma3"):
        path = tiny.write(arch, lab.folder, layers=12, width=512, feed_forward=1536, window=512, tensor_type="Q8_0")
        times = lab.versus(measure, path, characters_per_token=1)
        findings.append(f"{kind}: each token prefilled {shares['Pannier']:.2f} times, {times}")
    return "<br>".join(findings)


def schema(lab):
    """Time per token under a schema, over free decoding (no speculation in either)"""

    def per_token(server, prompt, **fields):
        timing = server.chat(prompt, 150, **fields)
        return (timing.seconds - timing.first_token_s) / timing.tokens

    held = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
    with lab.pannier(PANNIER_SPECULATION=0) as server:
        prompts = [lab.texts(n).story() for n in range(7)]
        return f"{median(per_token(server, p, **held) / per_token(server, p) for p in prompts):.2f}x"


def _picture(texts):
    picture, file = Image.new("RGB", (512, 384), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((150, 90, 350, 290), "red")
    ImageDraw.Draw(picture).text((10, 10), texts.document(5), "black")
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _ask(server, url, question):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return server.chat([{"role": "user", "content": content}], 1).seconds


def same_image(lab):
    """First token of a second question on the same image, SmolVLM-256M"""

    def measure(server, texts):
        _ask(server, url := _picture(texts), "What shape is this?")
        return _ask(server, url, "What colour is it?")

    return lab.versus(measure, *pretrained.smolvlm())


def new_image(lab):
    """First token of a question on an unseen image, SmolVLM-256M"""
    return lab.versus(lambda server, texts: _ask(server, _picture(texts), "What is this?"), *pretrained.smolvlm())


def many_clients(lab):
    """64 unrelated chats at once, 96 tokens each"""
    return lab.versus(lambda server, texts: workloads.eight_chats(server, texts, count=64)[0])


def huge_prompt(lab):
    """First token of a 30,000-token prompt, on a generated model"""
    path = tiny.write("llama", lab.folder, layers=4, width=256, feed_forward=1024, context=32768, tensor_type="Q8_0")
    return lab.versus(
        lambda server, texts: server.chat(texts.document(30_000), 1).seconds, path, characters_per_token=1
    )


def two_workers(lab):
    """Time of one answer over two workers, over that on one"""

    def server(*workers):
        return lab.pannier(PANNIER_WORKERS=",".join(worker.address for worker in workers), OLLAMA_SCHED_SPREAD=1)

    def ratio(texts):
        return workloads.one_answer(split, texts())[0] / workloads.one_answer(whole, texts())[0]

    workers = Worker("1GiB"), Worker("1GiB"), Worker("1GiB")
    with workers[0], workers[1], workers[2], server(*workers[:2]) as split, server(workers[2]) as whole:
        return f"{median(ratio(partial(lab.texts, n)) for n in range(7)):.2f}x"


def half_on_a_worker(lab):
    """One answer of 96 tokens, and a 256-token prompt, with half of the layers on a worker"""
    files, layers, threads = {"chat": [pretrained.smollm2()]}, 15, str(thread_count())
    with (
        Worker("1GiB", PANNIER_THREADS=threads) as our_worker,
        Worker("1GiB", PANNIER_THREADS=threads, PANNIER_KERNELS="0") as plain,  # which leaves ggml's RPC server
        Pannier("Pannier", lab.folder / "ours", {}, PANNIER_WORKERS=our_worker.address) as ours,
        lab.peer(files, "--rpc", plain.address, "-ngl", str(layers)) as peer,
    ):
        ours.server.add("chat", *files["chat"], parameters={"num_gpu": layers})
        answer = lab.compare(lambda server, texts: workloads.short_answer(server, texts)[0], ours, peer)
        prompt = lab.compare(lambda server, texts: workloads.short_prompt(server, texts)[0], ours, peer)
        assert loaded(ours.server)["chat"]["plan"]["devices"][0]["layers"] == layers
    return f"answer: {answer}<br>prompt: {prompt}"


def worker_sampling(lab):
    """Time with whole rows of logits from a worker, over that with candidates: for one answer, and for eight chats"""
    threads, found = str(thread_count()), []
    with (
        Worker("1GiB", PANNIER_THREADS=threads) as first,
        Worker("1GiB", PANNIER_THREADS=threads) as second,
        lab.pannier(PANNIER_WORKERS=first.address, PANNIER_DEVICE_SAMPLING="on") as on,
        lab.pannier(PANNIER_WORKERS=second.address, PANNIER_DEVICE_SAMPLING="off") as off,
    ):
        for workload in workloads.short_answer, partial(workloads.eight_chats, tokens=32):
            ratios = (workload(off, lab.texts(n))[0] / workload(on, lab.texts(n))[0] for n in range(7))
            found.append(f"{median(ratios):.2f}x")
    return ", ".join(found)


def interfaces(lab):
    """Time of a 100-token answer through each interface, over the native route's"""
    routes = {"native": "/api/chat", "OpenAI": "/v1/chat/completions", "Responses": "/v1/responses"}
    routes["Anthropic"] = "/v1/messages"
    with lab.pannier(PANNIER_SPECULATION=0) as server:
        server.server.add("capped", pretrained.smollm2(), parameters={"num_predict": 100, "temperature": 0})

        def seconds(name, prompt):
            turn = [{"role": "user", "content": prompt}]
            body = {"model": "capped", "stream": True, "temperature": 0}
            body |= {"input": turn} if name == "Responses" else {"messages": turn, "max_tokens": 100}
            started = time.perf_counter()
            if name == "CLI":
                command = [sys.executable, "-m", "pannier", "run", "capped", prompt]
                subprocess.run(
                    command, env=server.server.env, stdin=subprocess.DEVNULL, capture_output=True, check=True
                )
            else:
                server.server.http.post(routes[name], json=body).raise_for_status()
            return time.perf_counter() - started

        names, prompts = [*routes, "CLI"], [lab.texts(n).story() for n in range(7)]
        rounds = [{name: seconds(name, prompt) for name in ["native", *names]} for prompt in prompts]
    return ", ".join(f"{name} {median(r[name] / r['native'] for r in rounds):.2f}x" for name in names[1:])


def python_share(lab):
    """Python's share of a step in the runner"""
    return step_share.report(pretrained.smollm2())


CHECKS = (
    *(longest_gap, agent_loop, schema, same_image, new_image, many_clients),
    *(huge_prompt, two_workers, half_on_a_worker, worker_sampling, interfaces, python_share),
)
