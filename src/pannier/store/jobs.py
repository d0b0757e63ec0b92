"""Runs each create, pull and push in a child process.

Hashing, TLS and conversion then take nothing from the server's streams, their libraries never stay in its memory, and
cancelling is killing, which the store is built to survive.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
from msgspec import Struct

from pannier import errors
from pannier.lifeline import OWN_GROUP
from pannier.settings import Settings
from pannier.store import disk
from pannier.store.create.creating import Creation
from pannier.store.progress import Progress
from pannier.store.store import Store

MAX_RUNNING = 8  # more wait their turn

_turns = asyncio.Semaphore(MAX_RUNNING)


class Pull(Struct, frozen=True, tag=True):
    model: str
    insecure: bool = False


class Push(Struct, frozen=True, tag=True):
    model: str
    insecure: bool = False


class Create(Struct, frozen=True, tag=True):
    creation: Creation


class JobSpec(Struct, frozen=True):
    """The one line that the child reads."""

    job: Pull | Push | Create
    root: str
    cache_dir: str
    keep_unused: bool
    allowed_registries: tuple[str, ...]


class Line(Struct, frozen=True, omit_defaults=True):
    """Each line that the child writes."""

    progress: Progress | None = None
    error: str = ""
    error_type: str = ""  # a name in pannier.errors


async def run(job: Pull | Push | Create, store: Store, settings: Settings) -> AsyncGenerator[Progress]:
    """Closing the generator ends the job."""
    spec = JobSpec(job, str(store.root), str(store.cache_dir), settings.no_prune, settings.allowed_registries)
    async with _turns:
        child = await _start()
        assert child.stdin and child.stdout
        try:
            child.stdin.write(msgspec.json.encode(spec) + b"\n")
            async for data in child.stdout:
                line = msgspec.json.decode(data, type=Line)
                if line.progress is None:
                    raise getattr(errors, line.error_type)(line.error)
                yield line.progress
            if status := await child.wait():
                raise errors.PannierError(f"the job ended with status {status}; the server's log has the details")
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            child.stdin.close()
            await child.wait()
            await asyncio.to_thread(store.blobs.sweep)
    yield Progress("success")


async def _start() -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    try:
        return await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", "pannier.store.job", stdin=pipe, stdout=pipe, limit=1 << 24,
            **OWN_GROUP,  # Ctrl+C is for the server, which lets jobs finish while it drains
        )  # fmt: skip
    except OSError as error:
        raise disk.failure("start a process for this job", error, "check Pannier's installation") from error
