"""Where a model would run, for the page. Each answer is that of `pannier plan`, run as a child.

So the page and the command cannot disagree, a registry's libraries stay out of the server, and cancelling is killing.
"""

import asyncio
import os
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api.failures import without_folders
from pannier.api.http import Backend, backend, line, progress_reply, read
from pannier.errors import PannierError
from pannier.fleet.overview import emptied
from pannier.lifeline import OWN_GROUP, own_python
from pannier.store.layouts import rules
from pannier.store.model import StoredModel
from pannier.store.names import DEFAULT_TAG, parse_name
from pannier.store.remote import HUB_HOSTS

type Steps = AsyncGenerator[dict[str, Any]]

# Dry runs take cores from the models, so there is one at a time. A slow registry must not hold up the stored models.
_stored_turn, _offered_turn = asyncio.Lock(), asyncio.Lock()


class PlanBody(Struct):
    model: str = ""
    prepare: bool = False  # even if the model's files have to be adapted first, which copies them


async def stored(http: HttpRequest) -> Response:
    asked, parts = await read(http, PlanBody), backend(http)
    model = parts.store.get(asked.model)
    with suppress(PannierError):  # the command will say what is wrong
        if not asked.prepare and await asyncio.to_thread(_needs_copy, model):
            return Response(line({"deferred": True}), media_type="application/x-ndjson")
    return await progress_reply(_first_plan(parts, _stored_turn, ["--", model.name]), stream=True)


def _needs_copy(model: StoredModel) -> bool:
    with model.reading("its weights"):
        return bool(rules.weights_makers(model.header, model.name, has_projector=model.projector is not None))


async def offered(http: HttpRequest) -> Response:
    """A repository on Hugging Face gets a plan for each quantisation, or else one for its checkpoint."""
    name = parse_name((await read(http, PlanBody)).model)
    tries = [["--", str(name)]]
    if name.host.lower() in HUB_HOSTS and name.tag == DEFAULT_TAG:
        tries.insert(0, ["--all", *tries[0]])
    return await progress_reply(_first_plan(backend(http), _offered_turn, *tries), stream=True)


async def _first_plan(parts: Backend, turn: asyncio.Lock, *tries: list[str]) -> Steps:
    """Progress, and then `result` or `problem`. A name that cannot be planned is no failure of the server."""
    async with turn:
        nodes = [node for node in await parts.fleet.nodes(wait=True) if node.devices]
        if not nodes:
            yield {"problem": "no machine has reported its devices; try again when one has"}
            return
        node = max(nodes, key=lambda node: sum(device.total_bytes for device in node.devices))
        for arguments in tries:
            try:
                async with aclosing(
                    _plan("--probed", msgspec.json.encode(emptied(node)).decode(), *arguments)
                ) as steps:
                    async for step in steps:
                        yield step | {"node": node.name}
                return
            except PannierError as error:
                problem = without_folders(str(error), parts.settings)
        yield {"problem": problem}


async def _plan(*arguments: str) -> Steps:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a killed child cannot tidy up
        python, environment = own_python(os.environ | {"TMPDIR": folder, "PYTHONIOENCODING": "utf-8"})
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            python, "-P", "-m", "pannier", "plan", "--json", *arguments,
            stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment, limit=1 << 24, **OWN_GROUP,
        )  # fmt: skip
        assert child.stdout and child.stderr
        problem, warnings = "", []
        try:
            async for data in child.stderr:
                match data.decode(errors="replace").strip().replace(folder, "").partition(" "):
                    case "planning", _, tag:
                        yield {"planning": tag}
                    case "Warning:", _, warning:
                        warnings.append(warning)
                    case "Error:", _, reason:
                        problem = reason
            result = await child.stdout.read()
            if status := await child.wait():
                raise PannierError(problem or f"planning ended with status {status}; `pannier plan` shows why")
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
    yield {"result": msgspec.json.decode(result), "warnings": warnings}
