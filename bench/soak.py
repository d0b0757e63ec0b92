"""Mixed requests from many clients, over models that do not all fit, while things break: `python -m bench.soak`."""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import tiny
from tests.support.answers import broken_answers
from tests.support.server import Server, wait_until
from tests.support.streams import generate, loaded
from tests.support.workers import Worker

MODELS = "llama", "gemma3", "qwen35"
FAULTS = "runner killed", "runner stopped", "worker killed", "memory squeezed", "model deleted"
MARKER = re.compile(r"client-\d+-\d+")
SHARED = "All clients begin with this text, so that their prompts share cells in the pool. "
ROUTES = "/api/chat", "/v1/chat/completions", "/v1/messages"


class Soak(ExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.seed, self.outcomes, self.faults, self.errors = seed, Counter(), Counter(), Counter()
        self.probes = []
        self.worker = Worker("64MiB").__enter__()
        self.callback(lambda: self.worker.__exit__())
        # Each runner is charged about 130 MiB of the host, so this holds two.
        env = {"PANNIER_RAM": "400MiB", "PANNIER_STALL_TIMEOUT": 3, "PANNIER_THREADS": 1, "PANNIER_EVICTION_WAIT": "2s"}
        self.server = self.enter_context(Server(folder, PANNIER_WORKERS=self.worker.address, **env))
        self.paths = {arch: tiny.write(arch, folder, context=2048) for arch in MODELS}
        self.names = {arch: self.server.add(f"{arch}:0", path) for arch, path in self.paths.items()}
        self.deleted = set()

    def request(self, number):
        rng = random.Random(f"{self.seed} {number}")
        # Like real traffic, it favours one model for a while.
        model = MODELS[number // 100 % 3] if rng.random() < 0.9 else rng.choice(MODELS)
        marker = f"client-{number}-{rng.randrange(10**6)}"
        prompt = SHARED * rng.choice([0, 1, 4]) + marker + " pad" * rng.choices([0, 5, 60, 350], [10, 10, 10, 1])[0]
        name = self.names[model]
        try:
            outcome = rng.choice([self._chat] * 3 + [self._echo, self._probe])(rng, name, prompt, marker)
        except Exception as error:
            outcome = f"broken: {error!r}"[:200]
        self.outcomes[outcome] += 1

    def _chat(self, rng, model, prompt, marker):
        route, length = rng.choice(ROUTES), rng.choice([4, 16, 60])
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], "stream": True}
        body |= {"options": {"num_predict": length}} if route == ROUTES[0] else {"max_tokens": length}
        leave_after, text = rng.randrange(4) if rng.random() < 0.15 else None, ""
        with self.server.http.stream("POST", route, json=body) as reply:
            for index, line in enumerate(reply.iter_lines()):
                if index == leave_after:
                    return "cancelled"
                text += line
        if '"error"' in text:
            return self._failed(text[text.rindex('"error"') :])
        return "done" if re.search(r'"done":true|\[DONE\]|"message_stop"', text) else "broken: the stream just stopped"

    def _echo(self, rng, model, prompt, marker):
        """The schema makes the reply hold the request's marker, so that a reply sent to the wrong client shows."""
        reply = generate(self.server, model, prompt, 200, format={"const": marker}).json()
        if "error" in reply:
            return self._failed(reply["error"])
        return "done" if MARKER.findall(reply["response"]) == [marker] else "broken: another client's marker"

    def _probe(self, rng, model, prompt, marker):
        """A greedy answer, checked afterwards: another request's cells in its cache would have changed it."""
        options = {"temperature": 0} | rng.choices([{}, {"num_batch": 64}, {"num_batch": 128}], [18, 1, 1])[0]
        reply = generate(self.server, model, prompt, 24, options).json()
        if "error" in reply:
            return self._failed(reply["error"])
        self.probes.append((model.partition(":")[0], prompt, reply["response"]))
        return "done"

    def _failed(self, message):
        if any(f"'{name}' not found" in message for name in self.deleted):
            return "came after its model's deletion"
        self.errors[re.sub(r"\d+", "N", message)[:160]] += 1
        return "error"

    def inject(self, rng):
        """Break something that is in use, and say whether there was such a thing."""
        fault, models = rng.choice(FAULTS), list(loaded(self.server).values())
        busy = [model for model in models if model["requests"]]
        if not busy and not fault.startswith(("worker", "memory")):
            return False
        if fault == "model deleted":
            self._replace(rng.choice(busy)["name"].partition(":")[0])
        elif fault.startswith("runner"):
            with suppress(psutil.NoSuchProcess):
                runner = psutil.Process(rng.choice(busy)["pid"])
                runner.kill() if fault == "runner killed" else runner.suspend()
        elif not any(model["size_vram"] for model in models):
            return False
        else:
            if fault == "memory squeezed":
                self.worker.limit(1)
                time.sleep(1.5)
            self.worker.__exit__()
            self.worker = Worker("64MiB", port=int(self.worker.address.rpartition(":")[2])).__enter__()
        self.faults[fault] += 1
        return True

    def _replace(self, arch):
        """Store the same weights under another digest and name, and delete the model that is answering."""
        old, path = self.names[arch], self.paths[arch].with_name("again.gguf")
        path.write_bytes(self.paths[arch].read_bytes() + bytes(32 * (len(self.deleted) + 1)))
        self.names[arch] = self.server.add(f"{arch}:{len(self.deleted) + 1}", path)
        self.deleted.add(old)
        self.server.http.post("/api/generate", json={"model": old, "keep_alive": 0})
        self.server.http.request("DELETE", "/api/delete", json={"model": old}).raise_for_status()

    def footprint(self):
        """The server's MiB, its descriptors less connections and snapshots, and its processes, with no model loaded."""
        for name in self.names.values():
            self.server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        server = psutil.Process(self.server.process.pid)
        wait_until(lambda: not loaded(self.server), "the models to unload")
        time.sleep(2.5)  # for the spare runner
        held = [str(link.readlink()) for link in Path(f"/proc/{server.pid}/fd").iterdir()]
        descriptors = sum(not name.startswith("/memfd:") for name in held) - len(server.net_connections())
        return round(server.memory_info().rss / 2**20), descriptors, len(server.children(recursive=True))

    def wrong_answers(self):
        with quietly():
            return sum(
                broken_answers(path, [probe[1:] for probe in self.probes if probe[0] == arch], 24)
                for arch, path in self.paths.items()
            )


@contextmanager
def quietly():
    """Keep llama.cpp's log out of the report."""
    kept = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def run(folder, requests, clients, faults, seed, parts=4):
    with Soak(folder, seed) as soak:
        rng, footprints, finished = random.Random(seed), [], threading.Event()

        def break_things():
            while not finished.wait(0.05):
                if soak.faults.total() < 1.1 * faults * soak.outcomes.total() / requests:
                    soak.inject(rng)

        started = time.monotonic()
        for part in range(parts):
            finished.clear()
            with ThreadPoolExecutor(1) as breaker, ThreadPoolExecutor(clients) as pool:
                breaking = breaker.submit(break_things)
                list(pool.map(soak.request, range(requests * part // parts, requests * (part + 1) // parts)))
                finished.set()
                breaking.result()
            footprints.append(soak.footprint())
        log = soak.server.log()
        return {
            "seconds": round(time.monotonic() - started),
            "outcomes": soak.outcomes,
            "errors": soak.errors,
            "faults": soak.faults,
            "loads": log.count("INFO Loaded "),
            "recoveries": log.count("WARNING The runner of"),
            "tracebacks": log.count("Traceback"),
            "answers checked": len(soak.probes),
            "wrong answers": soak.wrong_answers(),
            "MiB, descriptors, processes": footprints,
        }


def problems(report):
    outcomes, (first, *_, last) = report["outcomes"], report["MiB, descriptors, processes"]
    checks = {
        "a request ended in neither done nor an error": any(outcome.startswith("broken") for outcome in outcomes),
        "under 99.9% ended in done": outcomes["error"] > 0.001 * (outcomes["done"] + outcomes["error"]),
        "an answer was wrong": report["wrong answers"],
        "the server logged a traceback": report["tracebacks"],
        "the server grew": last[0] > first[0] + 24 or last[1] > first[1] or last[2] > first[2],
    }
    return [problem for problem, found in checks.items() if found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"requests": 5000, "clients": 32, "faults": 100, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", type=Path, help="keep the server's log and files here")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        report = run(**options | {"folder": options["folder"] or Path(scratch)})
    print(json.dumps(report, indent=2))
    return "; ".join(problems(report)) or None


if __name__ == "__main__":
    sys.exit(main())
