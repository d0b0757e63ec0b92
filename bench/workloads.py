"""Everyday workloads. Each takes a contender and fresh texts, and gives seconds and the answers.

Answers stop where the model likes, and Ollama cannot be told otherwise, so times are scaled to the tokens asked for.
"""

import time
from concurrent.futures import ThreadPoolExecutor

_AFTER_UNLOAD_S = 2


def together(server, prompts, tokens):
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = list(pool.map(lambda prompt: server.chat(prompt, tokens), prompts))
    return time.perf_counter() - started, timings


def one_answer(server, texts):
    """One answer of 200 tokens, temperature 0.8"""
    timing = server.chat(texts.story(), 200)
    return timing.first_token_s + (timing.seconds - timing.first_token_s) * 199 / max(1, timing.tokens - 1), [timing]


def long_prompt(server, texts):
    """First token of an unseen 1,600-token prompt"""
    return server.chat(f"{texts.document(1560)}\n{texts.question()}", 1).seconds, []


def eight_chats(server, texts, count=8):
    """Eight unrelated chats at once, 96 tokens each"""
    seconds, timings = together(server, [texts.story() for _ in range(count)], 96)
    return seconds * count * 96 / sum(timing.tokens for timing in timings), timings


def one_document(server, texts):
    """Eight questions at once on one unseen 1,600-token document"""
    document = texts.document(1560)
    return together(server, [f"{document}\n{texts.question()}" for _ in range(8)], 32)[0], []


def renaming(server, texts):
    """Return a function with one name changed, greedy, per 200 tokens"""
    timings = [server.chat(texts.renaming(), 200, temperature=0) for _ in range(2)]
    return 200 * sum(timing.seconds for timing in timings) / sum(timing.tokens for timing in timings), timings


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


WORKLOADS = one_answer, long_prompt, eight_chats, one_document, renaming, after_unload, cold_start, embedding
