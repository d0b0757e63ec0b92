"""Everyday workloads. Each takes a contender and fresh texts, and gives seconds and the answers.

Answers stop where the model likes, and Ollama cannot be told otherwise, so times are scaled to the tokens asked for.
A workload's docstring has a line for each row that it measures.
"""

import time
from concurrent.futures import ThreadPoolExecutor

_AFTER_UNLOAD_S = 2


def together(server, prompts, tokens):
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = list(pool.map(lambda prompt: server.chat(prompt, tokens), prompts))
    return time.perf_counter() - started, timings


def scaled(timing, tokens):
    return timing.first_token_s + (timing.seconds - timing.first_token_s) * (tokens - 1) / max(1, timing.tokens - 1)


def one_answer(server, texts, tokens=200):
    """One answer of 200 tokens, temperature 0.8"""
    timing = server.chat(texts.story(), tokens)
    return scaled(timing, tokens), [timing]


def long_prompt(server, texts):
    """First token of an unseen 1,600-token prompt"""
    return server.chat(f"{texts.document(1560)}\n{texts.question()}", 1).seconds, []


def eight_chats(server, texts, count=8, tokens=96):
    """Eight unrelated chats at once, 96 tokens each"""
    seconds, timings = together(server, [texts.story() for _ in range(count)], tokens)
    return seconds * count * tokens / sum(timing.tokens for timing in timings), timings


def one_document(server, texts):
    """Eight questions at once on one unseen 1,600-token document"""
    document = texts.document(1560)
    return together(server, [f"{document}\n{texts.question()}" for _ in range(8)], 32)[0], []


def renaming(server, texts, tokens=200):
    """Return a function with one name changed, greedy, per 200 tokens"""
    timings = [server.chat(texts.renaming(), tokens, temperature=0) for _ in range(2)]
    return tokens * sum(timing.seconds for timing in timings) / sum(timing.tokens for timing in timings), timings


def after_unload(server, texts):
    """Next turn of a 1,600-token chat after its model was unloaded"""
    messages = [{"role": "user", "content": f"{texts.document(1540)}\n{texts.question()}"}]
    messages.append({"role": "assistant", "content": server.chat(messages, 24).text})
    server.unload()
    time.sleep(_AFTER_UNLOAD_S)
    return server.chat([*messages, {"role": "user", "content": texts.question()}], 1).seconds, []


def cold_start(server, texts):
    """First token from an unloaded model"""
    server.unload()
    time.sleep(_AFTER_UNLOAD_S)
    return server.chat(texts.story(), 1).seconds, []


def embedding(server, texts):
    """Embed 256 passages, 32 a request"""
    requests = [texts.passages(32) for _ in range(8)]
    server.embed(["Loaded."])
    started = time.perf_counter()
    for passages in requests:
        server.embed(passages)
    return time.perf_counter() - started, []


def short_answer(server, texts):
    """One answer of 96 tokens, temperature 0.8"""
    return one_answer(server, texts, tokens=96)


def four_chats(server, texts):
    """Four unrelated chats at once, 48 tokens each"""
    return eight_chats(server, texts, count=4, tokens=48)


def short_renaming(server, texts):
    """Return a function with one name changed, greedy, per 128 tokens"""
    return renaming(server, texts, tokens=128)


def two_turns(server, texts):
    """First token of an unseen 1,600-token prompt
    That chat's next turn: 130 new tokens, 48 out"""
    messages = [{"role": "user", "content": f"{texts.document(1560)}\n{texts.question()}"}]
    first = server.chat(messages, 4)
    messages.append({"role": "assistant", "content": first.text})
    second = server.chat([*messages, {"role": "user", "content": f"{texts.document(95)}\n{texts.question()}"}], 48)
    return (first.first_token_s, scaled(second, 48)), []


def deep(server, texts):
    """First token of an unseen 8,000-token prompt
    48 tokens at that depth"""
    timing = server.chat(f"{texts.document(7700)}\n{texts.story()}", 49)
    return (timing.first_token_s, scaled(timing, 49) - timing.first_token_s), [timing]


def short_prompt(server, texts):
    """First token of an unseen 256-token prompt"""
    return server.chat(texts.document(200), 1).seconds, []


# By table: its model, and its workloads.
TABLES = {
    "real-size": ("1.7b", (short_answer, four_chats, short_renaming, two_turns)),
    "small": (
        "135m",
        (one_answer, long_prompt, eight_chats, one_document, renaming, after_unload, cold_start, embedding),
    ),
}
WORKLOADS = *(each for _, workloads in TABLES.values() for each in workloads), deep, short_prompt
