"""Times Pannier beside llama-server and Ollama. Nothing else should be running."""

import argparse
import shlex
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from bench import chart, models, peer, table, width
from bench.contenders import LlamaServer, Ollama, Pannier
from bench.texts import Texts
from bench.workloads import TABLES, WORKLOADS
from tests.support import pretrained

TUNINGS = {"-np 1": "-np 1", "-np 8": "-np 8 -kvu -c 16384 --spec-default"}
NEED_TRAINED_WEIGHTS = ("renaming", "short_renaming", "embedding")


def arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = [*TABLES, "width", *(check.__name__ for check in (*WORKLOADS, *width.CHECKS))]
    parser.add_argument("only", nargs="*", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--model", choices=models.NAMES, help="for a table, in place of its own; 135m for workloads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-server", help="the program; by default it is built from the pinned source")
    parser.add_argument("--ollama", default=shutil.which("ollama"), help="the program; left out if there is none")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="'NAME=PROGRAM FLAGS'",
        help="one that takes llama-server's flags",
    )
    parser.add_argument("--defaults-only", action="store_true", help="leave out the tuned llama-servers")
    parser.add_argument("--seed", default=uuid.uuid4().hex, help="of the texts; by default they are new")
    parser.add_argument("--chart", type=Path, help="write the first table's chart here")
    return parser.parse_args()


def contenders(stack, options, files, folder):
    tunings = {"": ""} | ({} if options.defaults_only else TUNINGS)
    commands = {
        f"llama-server {label}".strip(): [options.llama_server, *flags.split()] for label, flags in tunings.items()
    }
    commands |= {name: shlex.split(command) for name, command in (each.split("=", 1) for each in options.peer)}
    yield stack.enter_context(Pannier("Pannier", folder / "pannier", files))
    for name, (program, *flags) in commands.items():
        yield stack.enter_context(LlamaServer(name, folder / name, files, program, flags))
    if options.ollama:
        yield stack.enter_context(Ollama("Ollama", folder / "ollama", files, options.ollama))


def run_table(options, model, workloads):
    trained, files, rows = model in models.TRAINED, {"chat": [models.path(model)]}, {}
    workloads = [each for each in workloads if trained or each.__name__ not in NEED_TRAINED_WEIGHTS]
    if any(each.__name__ == "embedding" for each in workloads):
        files["embed"] = [pretrained.minilm()]

    def new_texts(label):
        return Texts(options.seed + label) if trained else Texts(options.seed + label, 1)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = list(contenders(stack, options, files, Path(folder)))
        for workload in workloads:
            if not (found := table.rows(workload, table.measure(workload, servers, new_texts, options.rounds))):
                print(f"Left out, since answers looped in every round: {workload.__name__}")
            rows |= found
    print(table.markdown(rows), flush=True)
    return rows


def main():
    options = arguments()
    options.llama_server = options.llama_server or peer.llama_server()
    only = options.only or [*TABLES, "width"]
    tables = [TABLES[name] for name in TABLES if name in only]
    if single := [each for each in WORKLOADS if each.__name__ in only]:
        tables.append(("135m", single))
    for index, (model, workloads) in enumerate(tables):
        rows = run_table(options, options.model or model, workloads)
        if options.chart and not index:
            options.chart.write_text(chart.svg(rows))
    for check in (each for each in width.CHECKS if {"width", each.__name__} & {*only}):
        with tempfile.TemporaryDirectory() as folder:
            lab = width.Lab(Path(folder) / check.__name__, options.llama_server, options.seed, options.rounds)
            print(f"| {check.__doc__} | {check(lab)} |", flush=True)


main()
