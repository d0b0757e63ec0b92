"""Ollama's routes for listing, describing and managing models."""

import asyncio
import hashlib
from datetime import datetime
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pannier.api.body import encode
from pannier.api.http import backend, is_local, json_reply, progress_reply, read
from pannier.api.ollama import runners
from pannier.chat import budget
from pannier.chat.capabilities import capabilities, shown_template, thinking
from pannier.chat.templates.choosing import written_source
from pannier.errors import BusyError, InvalidRequestError, NotFoundError, PannierError
from pannier.settings import Settings
from pannier.store import disk, jobs, pruning, showing
from pannier.store.create.creating import Creation
from pannier.store.manifest import digest_hex
from pannier.store.model import StoredModel
from pannier.store.names import parse_name

_WRITE_BYTES = 4 << 20

_rows: WeakKeyDictionary[StoredModel, msgspec.Raw] = WeakKeyDictionary()


class NamedBody(Struct):
    model: str = ""
    name: str = ""  # the older spelling

    def __post_init__(self) -> None:
        self.model = self.model or self.name


class ShowBody(NamedBody):
    verbose: bool = False
    all_manifests: bool = False
    system: str = ""
    options: dict[str, Any] = msgspec.field(default_factory=dict)


class TransferBody(NamedBody):
    insecure: bool = False
    stream: bool = True


class CopyBody(Struct):
    source: str = ""
    destination: str = ""


class PruneBody(Struct):
    remove: bool = False


async def tags(request: Request) -> Response:
    parts = backend(request)
    rows = await asyncio.to_thread(lambda: [_row(model, parts.settings) for model in parts.store.models()])
    return json_reply({"models": rows})


def _row(model: StoredModel, settings: Settings) -> msgspec.Raw:
    if known := _rows.get(model):
        return known
    row = {"name": model.name, "model": model.name, "modified_at": _modified_at(model), "size": model.size}
    row |= {"digest": model.digest, "details": {}}
    # A model that is damaged or cannot run is still listed, so that it can be found and removed.
    try:
        row["details"] = details = runners.details(model)
        for key in ("context_length", "embedding_length"):
            if isinstance(value := getattr(model.config, key) or model.header.of_architecture(key), int):
                details[key] = value
        row["capabilities"] = capabilities(model, settings)
        _rows[model] = msgspec.Raw(encode(row))
    except PannierError as error:
        if isinstance(error, BusyError) and isinstance(error.__cause__, OSError) and disk.is_passing(error.__cause__):
            raise  # or a client would take the model for one without capabilities
    return msgspec.Raw(encode(row))


def _modified_at(model: StoredModel) -> str:
    return datetime.fromtimestamp(model.modified).astimezone().isoformat()


async def show(request: Request) -> Response:
    asked, parts = await read(request, ShowBody), backend(request)
    model = parts.store.get(asked.model)
    with model.reading("its weights"):  # long arrays are read only now
        reply = await asyncio.to_thread(_describe, model, asked, parts.settings, is_local(request))
    if request.headers.get("user-agent", "").startswith("GitHubCopilotChat/"):
        reply["model_info"]["general.basename"] = asked.model  # it labels models by this key
    if asked.all_manifests:  # only the child that runs here is described
        reply = {"manifests": [{"runner": runners.runner(model), **reply}], "license": reply.get("license", "")}
    return json_reply(reply)


def _describe(model: StoredModel, asked: ShowBody, settings: Settings, with_paths: bool) -> dict[str, Any]:
    header, projector = model.header, model.projector_header
    reply = {
        "license": "\n".join(model.licenses),
        "modelfile": showing.modelfile(model, with_paths=with_paths),
        "parameters": showing.parameter_lines(model.parameters | asked.options),
        "template": shown_template(model, settings),
        "system": asked.system or model.system,
        "renderer": model.config.renderer,
        "parser": model.config.parser,
        "requires": model.config.requires,
        "details": runners.details(model),
        "manifests": runners.manifests(model),
        "messages": model.messages,
        "model_info": showing.metadata(header, verbose=asked.verbose),
        "projector_info": projector and showing.metadata(projector, verbose=asked.verbose),
        "tensors": showing.tensors(header),
        "capabilities": capabilities(model, settings),
        "thinking": thinking(model, settings),
        "modified_at": _modified_at(model),
    }
    return {key: value for key, value in reply.items() if value}


async def copy(request: Request) -> Response:
    asked = await read(request, CopyBody)
    return _done(await asyncio.to_thread(backend(request).store.copy, asked.source, asked.destination) or "success")


async def delete(request: Request) -> Response:
    asked = await read(request, NamedBody)
    return _done(await asyncio.to_thread(backend(request).store.delete, asked.model))


def _done(notice: str) -> Response:
    return json_reply({"status": notice}) if notice else Response()


async def prune(request: Request) -> Response:
    asked = await read(request, PruneBody)
    return json_reply({"unused": await asyncio.to_thread(pruning.prune, backend(request).store, remove=asked.remove)})


async def has_blob(request: Request) -> Response:
    digest = request.path_params["digest"]
    if backend(request).store.blobs.size(digest) is None:
        raise NotFoundError(f"blob {digest} not found")
    return Response()


async def add_blob(request: Request) -> Response:
    blobs, expected = backend(request).store.blobs, digest_hex(request.path_params["digest"])
    if blobs.size(request.path_params["digest"]) is not None:
        return Response()
    with blobs.scratch() as folder:
        disk.require_space(folder, int(request.headers.get("content-length", 0)))
        with (folder / "upload").open("wb") as file:
            found = await _receive(request, file)
        if found != expected:
            raise InvalidRequestError(f'digest mismatch, expected "sha256:{expected}", got "sha256:{found}"')
        await asyncio.to_thread(blobs.add_file, folder / "upload", "", f"sha256:{found}")
    return Response(status_code=201)


async def _receive(request: Request, file: BinaryIO) -> str:
    """Write the body to a file, off the event loop, and return its SHA-256."""
    sha, pending = hashlib.sha256(), bytearray()

    def flush() -> None:
        sha.update(pending)
        file.write(pending)
        pending.clear()

    async for chunk in request.stream():
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(flush)
    await asyncio.to_thread(flush)
    return sha.hexdigest()


async def create(request: Request) -> Response:
    creation = await read(request, Creation)
    creation.check()
    if creation.template:
        await budget.run(written_source(creation.template).load)
    return await _run(request, jobs.Create(creation), creation.stream)


async def pull(request: Request) -> Response:
    asked = await read(request, TransferBody)
    parse_name(asked.model)
    return await _run(request, jobs.Pull(asked.model, asked.insecure), asked.stream)


async def push(request: Request) -> Response:
    asked = await read(request, TransferBody)
    backend(request).store.get(asked.model)
    return await _run(request, jobs.Push(asked.model, asked.insecure), asked.stream)


async def _run(request: Request, job: jobs.Pull | jobs.Push | jobs.Create, stream: bool) -> Response:
    parts = backend(request)
    return await progress_reply(jobs.run(job, parts.store, parts.settings), stream=stream)


routes = [
    Route("/api/tags", tags, methods=["GET"]),
    Route("/api/show", show, methods=["POST"]),
    Route("/api/copy", copy, methods=["POST"]),
    Route("/api/delete", delete, methods=["DELETE"]),
    Route("/api/prune", prune, methods=["POST"]),
    Route("/api/blobs/{digest}", has_blob, methods=["HEAD"]),
    Route("/api/blobs/{digest}", add_blob, methods=["POST"]),
    Route("/api/create", create, methods=["POST"]),
    Route("/api/pull", pull, methods=["POST"]),
    Route("/api/push", push, methods=["POST"]),
]
