"""One answer of SmolLM2-1.7B with the 135M in the store, beside llama-server with and without that draft."""

import argparse
import random
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from bench import models, peer, table
from bench.contenders import LlamaServer, Pannier
from bench.texts import PLACES, SUBJECTS, Texts
from bench.workloads import eight_chats, four_chats, scaled, short_renaming

TASKS = (
    *("an LRU cache", "a priority queue", "a trie with prefix search", "a token bucket rate limiter", "a CSV parser"),
    *("a sparse matrix", "a bank account with a ledger", "a graph with shortest paths", "a ring buffer", "a timetable"),
)
FIELDS = {"name": "string", "age": "integer", "occupation": "string", "city": "string", "biography": "string"}
_PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
SCHEMA = _PERSON | {
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": 4}},
    "required": ["people"],
}


class Prompts(Texts):
    def __init__(self, seed, tokens):
        super().__init__(seed)
        self.tokens, self._choose = tokens, random.Random(seed).choice

    def program(self):
        return f"Write a complete Python class for {self._choose(TASKS)}, with docstrings, and an example of its use."

    def people(self):
        return (
            f"Invent four people who know {self._choose(SUBJECTS)} in {self._choose(PLACES)}. "
            f"Answer in JSON: a list `people`, each with {', '.join(FIELDS)}."
        )


def prose(server, texts):
    """New prose"""
    timing = server.chat(texts.story(), texts.tokens)
    return scaled(timing, texts.tokens), [timing]


def code(server, texts):
    """New code"""
    timing = server.chat(texts.program(), texts.tokens)
    return scaled(timing, texts.tokens), [timing]


def under_schema(server, texts):
    """JSON under a schema"""
    shape = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    timing = server.chat(texts.people(), texts.tokens, response_format=shape)
    return scaled(timing, texts.tokens), [timing]


def short_answer(server, texts):
    """16 tokens after an unseen 400-token prompt"""
    return scaled(server.chat(f"{texts.document(380)}\n{texts.question()}", 16), 16), []


def two_chats(server, texts):
    """Two unrelated chats at once, 64 tokens each"""
    return eight_chats(server, texts, count=2, tokens=64)


WORKLOADS = {
    each.__name__: each for each in (prose, code, under_schema, short_answer, short_renaming, two_chats, four_chats)
}


def contenders(options, folder):
    files, draft = {"chat": [options.model or models.path("1.7b")]}, options.draft or models.path("135m")
    yield Pannier("Pannier", folder / "drafted", files | {"small": [draft]})
    yield Pannier("Pannier with no draft model", folder / "plain", files)
    drafting = ["-np", "1", "--spec-type", "draft-simple", "--spec-draft-model", str(draft), "--spec-draft-n-max", "3"]
    tunings = {"": [], "-np 1": ["-np", "1", "--spec-default"], "with the draft": drafting}
    for label, flags in tunings.items() if options.llama_server != "none" else ():
        name = f"llama-server {label}".strip()
        yield LlamaServer(name, folder / name, files, options.llama_server, flags)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.drafts", description=__doc__)
    parser.add_argument("only", nargs="*", choices=list(WORKLOADS), metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--model", type=Path, help="another GGUF")
    parser.add_argument("--draft", type=Path, help="another GGUF")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--llama-server", help="the program, or `none`; by default it is built from the pinned source")
    parser.add_argument("--seed", default=uuid.uuid4().hex, help="of the prompts; by default they are new")
    options = parser.parse_args()
    options.llama_server = options.llama_server or peer.llama_server()
    rows = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = [stack.enter_context(each) for each in contenders(options, Path(folder))]
        servers[0].chat("Hello.", 2)
        [loaded] = servers[0].server.http.get("/api/ps").json()["models"]
        assert loaded["plan"]["draft"], servers[0].server.log()
        for workload in map(WORKLOADS.get, options.only or WORKLOADS):
            rounds = table.measure(
                workload, servers, lambda label: Prompts(options.seed + label, options.tokens), options.rounds
            )
            rows |= table.rows(workload, rounds)
        counters = servers[0].server.http.get("/metrics").text.splitlines()
    print(table.markdown(rows))
    print(*(line for line in counters if line.startswith(("pannier_drafted", "pannier_accepted"))), sep="\n")


if __name__ == "__main__":
    main()
