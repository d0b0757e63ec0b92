"""Times each feature through every interface that has it, small and large: `python -m bench.interfaces`.

The interfaces take turns within a round. A figure is the median, over the rounds, of an interface's time over that of
the row's first. The model recites a script and is tiny, so nearly all of the time is the server's own.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import click

from bench.texts import Texts
from tests.support import scripted
from tests.support.server import Server

OLLAMA, CHAT, RESPONSES, ANTHROPIC = "/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages"
MOST_TOKENS = 100
QUESTION = [{"role": "user", "content": "Hello."}]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def bodies(messages, ollama=None, chat=None, responses=None, anthropic=None):
    """A request to each dialect, by its route."""
    return {
        OLLAMA: {"model": "chat", "messages": messages, "stream": False, **(ollama or {})},
        CHAT: {"model": "chat", "messages": messages, **(chat or {})},
        RESPONSES: {"model": "chat", "input": messages, **(responses or {})},
        ANTHROPIC: {"model": "chat", "messages": messages, "max_tokens": MOST_TOKENS, **(anthropic or {})},
    }


def each_route(post, by_route):
    return {route: partial(post, route, body) for route, body in by_route.items()}


def record(fields):
    properties = {f"field_{number}": {"type": "boolean"} for number in range(fields)}
    return {"type": "object", "properties": properties, "required": ["field_0"]}


def chat_of(turns):
    texts = Texts(turns)
    return [{"role": role, "content": texts.document(1)} for _ in range(turns) for role in ("user", "assistant")]


def schema(post, size):
    """A schema of {} properties"""
    shape = record(size)
    format = {"type": "json_schema", "name": "record", "schema": shape}
    nested = {"response_format": {"type": "json_schema", "json_schema": format}}
    flat, config = {"text": {"format": format}}, {"output_config": {"format": format}}
    return each_route(post, bodies(QUESTION, {"format": shape}, nested, flat, config))


def tool_call(post, size):
    """A call among {} strict tools"""
    functions = [{"name": f"tool_{number}", "parameters": record(8), "strict": True} for number in range(size)]
    nested = {"tools": [{"type": "function", "function": each} for each in functions]}
    flat = {"tools": [{"type": "function", **each} for each in functions]}
    own = {"tools": [{"name": each["name"], "input_schema": each["parameters"], "strict": True} for each in functions]}
    return each_route(post, bodies([{"role": "user", "content": "Call."}], nested, nested, flat, own))


def history(post, size):
    """A cached history of {} turns"""
    return each_route(post, bodies([*chat_of(size), *QUESTION]))


def stored_turn(post, size):
    """The turn after {} stored ones"""
    earlier = [*chat_of(size), *QUESTION]
    first = post(RESPONSES, {"model": "chat", "input": earlier})
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    ways = {
        "sent whole": {"input": [*earlier, *first["output"], *QUESTION]},
        "item_reference": {"input": [*earlier, *references, *QUESTION]},
        "previous_response_id": {"input": QUESTION, "previous_response_id": first["id"]},
    }
    return {way: partial(post, RESPONSES, {"model": "chat", **fields}) for way, fields in ways.items()}


def rerank(post, size):
    """Reranking {} documents (ms-marco-MiniLM-L6)"""
    texts = Texts(size)
    body = {"model": "reranker", "query": "What is a class?", "documents": [texts.document(1) for _ in range(size)]}
    return each_route(post, dict.fromkeys(("/rerank", "/api/rerank", "/v1/rerank", "/v2/rerank"), body))


SIZES = {schema: (4, 400), tool_call: (2, 100), history: (2, 50), stored_turn: (2, 50), rerank: (2, 64)}


def measure(ways, rounds):
    """The first way's median time, and each way's median ratio to it. A first round, which fills caches, is dropped."""
    names, kept = list(ways), []
    for number in range(rounds + 1):
        seconds = {}
        for name in names[number % len(names) :] + names[: number % len(names)]:
            started = time.perf_counter()
            ways[name]()
            seconds[name] = time.perf_counter() - started
        kept += [seconds] if number else []
    ratios = {name: median(seconds[name] / seconds[names[0]] for seconds in kept) for name in names[1:]}
    return median(seconds[names[0]] for seconds in kept), ratios


@click.command()
@click.option("--rounds", default=15, show_default=True)
def main(rounds):
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:

        def post(route, body):
            reply = server.http.post(route, json=body)
            assert reply.is_success, reply.text
            return reply.json()

        cues = {"Call.": ["<tool_call>"]}  # the grammar supplies the rest
        file = scripted.write(
            Path(folder), ["Hi"], cues=cues, special=["<tool_call>"], template=TEMPLATE, context=2**16
        )
        server.add("chat", file, parser="qwen3", parameters={"num_predict": MOST_TOKENS, "stop": ["</tool_call>"]})
        server.model("reranker")
        print("| Feature | First way | Its time, ms | Over the small size | The others, over the first |")
        print("|---" * 5 + "|")
        for feature, sizes in SIZES.items():
            smallest = None
            for size in sizes:
                seconds, ratios = measure(ways := feature(post, size), rounds)
                smallest = smallest or seconds
                others = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
                cells = (
                    feature.__doc__.format(size),
                    next(iter(ways)),
                    f"{1e3 * seconds:.1f}",
                    f"{seconds / smallest:.1f}",
                )
                print(f"| {' | '.join(cells)} | {others} |", flush=True)


if __name__ == "__main__":
    main()
