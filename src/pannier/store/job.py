"""`python -m pannier.store.job`: the child that `jobs.run` starts."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import msgspec

from pannier import errors
from pannier.lifeline import exit_when_input_closes
from pannier.store import disk
from pannier.store.create.creating import create
from pannier.store.jobs import Create, JobSpec, Line, Pull, Push
from pannier.store.progress import Report
from pannier.store.store import Store


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=JobSpec)
    exit_when_input_closes()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log

    def send(line: Line) -> None:
        pipe.write(msgspec.json.encode(line) + b"\n")
        pipe.flush()

    try:
        with disk.explained():
            _work(spec, lambda progress: send(Line(progress)))
    except errors.PannierError as error:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        send(Line(error=str(error), error_type=public.__name__))


def _work(spec: JobSpec, report: Report) -> None:
    store = Store(Path(spec.root), Path(spec.cache_dir), keep_unused=spec.keep_unused)
    # The locked folder tells `prune` that blobs which no manifest names yet are about to be. A push writes nothing.
    with nullcontext() if isinstance(spec.job, Push) else store.blobs.scratch():
        match spec.job:
            case Create(creation):
                if creation.parent and not _has(store, creation.parent):
                    _transfer(Pull(creation.parent), store, spec, report)
                create(store, creation, report)
            case job:
                _transfer(job, store, spec, report)


def _transfer(job: Pull | Push, store: Store, spec: JobSpec, report: Report) -> None:
    from pannier.store.remote import pulling, pushing, web  # a create seldom needs HTTP

    transfer = pulling.pull if isinstance(job, Pull) else pushing.push
    transfer(store, job.model, web.Policy(spec.allowed_registries, job.insecure), report)


def _has(store: Store, name: str) -> bool:
    try:
        store.get(name)
    except errors.NotFoundError:
        return False
    return True


if __name__ == "__main__":
    main()
