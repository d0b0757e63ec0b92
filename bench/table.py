"""Runs the workloads on the contenders, taking turns, and reports the peers' times over ours."""

import sys
import time
from statistics import geometric_mean, median

import numpy as np

from bench.texts import loops

BEST = "best llama-server"


def measure(workload, contenders, new_texts, rounds):
    """Seconds per round for each contender. All get the same texts; a round in which any answer loops is dropped."""
    kept = []
    for contender in contenders:
        contender.chat("Hello.", 2)
        contender.rest()
    for attempt in range(3 * rounds):
        seconds = {}
        for turn in range(len(contenders)):
            contender = contenders[(turn + attempt) % len(contenders)]
            contender.chat("Hello.", 2)
            time.sleep(0.2)
            seconds[contender.name], answers = workload(contender, new_texts(f"{workload.__name__} {attempt}"))
            contender.rest()
            if sum(loops(answer.text) for answer in answers) > len(answers) // 4:
                break
        else:
            kept.append(seconds)
            print(
                workload.__name__,
                {name: np.round(value, 3).tolist() for name, value in seconds.items()},
                file=sys.stderr,
            )
        if len(kept) == rounds:
            break
    return kept


def rows(workload, rounds):
    """By title. None if answers looped in every round."""
    titles = workload.__doc__.splitlines() if rounds else []
    return {
        title: row([{name: np.atleast_1d(value)[index] for name, value in seconds.items()} for seconds in rounds])
        for index, title in enumerate(titles)
    }


def row(rounds):
    """Our median time, and for each peer the median over the rounds of its time over ours."""
    peers = sorted(set(rounds[0]) - {"Pannier"})
    ratios = {peer: median(seconds[peer] / seconds["Pannier"] for seconds in rounds) for peer in peers}
    if len(tuned := [peer for peer in peers if peer.startswith("llama-server")]) > 1:
        ratios[BEST] = min(ratios[peer] for peer in tuned)
    shown = {peer: ratio for peer, ratio in ratios.items() if not peer.startswith("llama-server ")}
    return median(seconds["Pannier"] for seconds in rounds), shown


def markdown(rows):
    peers = list(next(iter(rows.values()))[1])
    lines = [["Workload", "Pannier, s", *(f"Over {peer}" for peer in peers)], ["---"] * (2 + len(peers))]
    lines += [[title, f"{ours:.2f}", *(f"{ratios[p]:.2f}" for p in peers)] for title, (ours, ratios) in rows.items()]
    means = [geometric_mean(ratios[peer] for _, ratios in rows.values()) for peer in peers]
    lines.append(["**Geometric mean**", "", *(f"**{mean:.2f}**" for mean in means)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
