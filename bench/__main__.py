"""Times Pannier beside llama-server and Ollama. Nothing else should be running."""

import argparse
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from bench import chart, peer, synthetic, table, width
from bench.contenders import LlamaServer, Ollama, Pannier
from bench.texts import Texts
from bench.workloads import WORKLOADS
from tests.support import pretrained

TUNINGS = {"-np 1": "-np 1", "-np 8": "-np 8 -kvu -c 16384 --spec-default"}
NEED_REAL_WEIGHTS = ("renaming", "embedding")


def arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = [check.__name__ for check in (*WORKLOADS, *width.CHECKS)]
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"table, width, or any of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-server", help="the program; by default it is built from the pinned source")
    parser.add_argument("--ollama", default=shutil.which("ollama"), help="the program; left out if there is none")
    parser.add_argument("--defaults-only", action="store_true", help="leave out the tuned llama-servers")
    parser.add_argument("--shape", choices=synthetic.SHAPES, help="run the table on random weights of this size")
    parser.add_argument("--seed", default=uuid.uuid4().hex, help="of the texts; by default they are new")
    parser.add_argument("--chart", type=Path, help="write the table's chart here")
    return parser.parse_args()


def run_table(options, workloads, folder):
    if options.shape:
        models = {"chat": [synthetic.write(options.shape, folder)]}
        workloads = [workload for workload in workloads if workload.__name__ not in NEED_REAL_WEIGHTS]
    else:
        models = {"chat": [pretrained.smollm2()], "embed": [pretrained.minilm()]}

    def new_texts(label):
        return Texts(options.seed + label, 1) if options.shape else Texts(options.seed + label)

    with ExitStack() as stack:
        contenders = [stack.enter_context(Pannier("Pannier", folder / "pannier", models))]
        for label, flags in ({"": ""} | ({} if options.defaults_only else TUNINGS)).items():
            name = f"llama-server {label}".strip()
            server = LlamaServer(name, folder / name, models, options.llama_server, flags.split())
            contenders.append(stack.enter_context(server))
        if options.ollama:
            contenders.append(stack.enter_context(Ollama("Ollama", folder / "ollama", models, options.ollama)))
        measured = {w.__doc__: table.measure(w, contenders, new_texts, options.rounds) for w in workloads}
    rows = {title: table.row(rounds) for title, rounds in measured.items() if rounds}
    print(table.markdown(rows), flush=True)
    for title in measured.keys() - rows.keys():
        print(f"Left out, since answers looped in every round: {title}")
    if options.chart:
        options.chart.write_text(chart.svg(rows))


def main():
    options = arguments()
    options.llama_server = options.llama_server or peer.llama_server()

    def chosen(group, checks):
        return [check for check in checks if not options.only or {group, check.__name__} & set(options.only)]

    with tempfile.TemporaryDirectory() as folder:
        if workloads := chosen("table", WORKLOADS):
            run_table(options, workloads, Path(folder))
        for check in chosen("width", width.CHECKS):
            finding = check(
                width.Lab(Path(folder) / check.__name__, options.llama_server, options.seed, options.rounds)
            )
            print(f"| {check.__doc__} | {finding} |", flush=True)


main()
