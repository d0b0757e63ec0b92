"""Makes a model from the files of a Hugging Face repository."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from pannier.errors import InvalidRequestError, NotFoundError
from pannier.store import disk
from pannier.store.create.creating import Creation, finish
from pannier.store.create.layers import File, LayerMaker
from pannier.store.create.sources import is_checkpoint, is_head
from pannier.store.model import DamagedError
from pannier.store.names import Name
from pannier.store.progress import Progress, Report, tell
from pannier.store.remote import download, previews
from pannier.store.remote.choosing import TEXT_FILES, import_type, is_projector
from pannier.store.remote.download import Remote
from pannier.store.remote.hub import Hub
from pannier.store.remote.web import MAX_DOCUMENT_BYTES, Policy
from pannier.store.store import Store


def pull(store: Store, name: Name, policy: Policy, report: Report) -> None:
    with closing(Hub(name, policy)) as hub:
        report(Progress("pulling manifest"))
        remotes = hub.files()
        quantization = import_type(name.tag) if is_checkpoint(remotes) else None
        source = _fingerprint(remotes, quantization)
        weights = {file: remote for file, remote in remotes.items() if file not in TEXT_FILES}
        with download.claimed(store.blobs, source, list(weights.values()), report) as folder:
            if _reuse(store, name, source, report):
                return
            _require_usable(store, name, weights)
            texts = _texts(remotes)
            files = _download(store, weights, folder, report)
            with store.blobs.scratch() as scratch:
                maker = LayerMaker(store.blobs, scratch, report, import_as=None)
                heads = [files.pop(file) for file in list(files) if is_head(file)]
                layers = [*maker.layers(files, quantization), *(maker.layer(head, "draft", None) for head in heads)]
            finish(store, name, layers, texts, report, source=source)


def _require_usable(store: Store, name: Name, remotes: Mapping[str, Remote]) -> None:
    if is_checkpoint(remotes):
        from pannier.store import importers  # loads numpy

        check_importable(remotes)
        with store.blobs.scratch() as scratch:
            importers.check(previews.hollow_checkpoint(remotes, scratch / "checkpoint"))
    elif not all(remote.digest and store.blobs.size(remote.digest) for remote in remotes.values()):
        weights = [remote for file, remote in remotes.items() if not (is_projector(file) or is_head(file))]
        previews.require_runnable(str(name), weights, [remotes[file] for file in remotes if is_projector(file)])


def _fingerprint(remotes: Mapping[str, Remote], quantization: str | None) -> str:
    versions = {file: remote.version or remote.url for file, remote in remotes.items()}
    return hashlib.sha256(msgspec.json.encode([versions, quantization])).hexdigest()


def _reuse(store: Store, name: Name, source: str, report: Report) -> bool:
    """Give the name to a sound model that was made from the same files, if there is one."""
    for model in store.models():
        with suppress(DamagedError, NotFoundError):
            if model.config.source != source:
                continue
            report(Progress("verifying sha256 digest"))
            if all(store.blobs.is_intact(layer.digest) for layer in model.manifest.blobs):
                report(Progress("writing manifest"))
                tell(report, store.put(name, model.manifest_bytes))
                return True
    return False


def _download(store: Store, remotes: Mapping[str, Remote], folder: Path, report: Report) -> dict[str, File]:
    files = {
        file: File(store.blobs.path(remote.digest), remote.digest)
        for file, remote in remotes.items()
        if remote.digest and store.blobs.is_intact(remote.digest)
    }
    needed = sum(download.missing_bytes(remote, folder) for file, remote in remotes.items() if file not in files)
    converted = sum(remote.size for remote in remotes.values()) if is_checkpoint(remotes) else 0
    disk.require_space(folder, needed + converted)
    for file, remote in remotes.items():
        # A bar for each small file of a checkpoint would bury the ones that matter.
        shown = report if file.lower().endswith((".gguf", ".safetensors")) else lambda progress: None
        if file not in files:
            files[file] = File(download.download(remote, folder, shown), remote.digest)
        shown(remote.progress(remote.size))
    return files


def check_importable(remotes: Mapping[str, Remote]) -> None:
    from pannier.store import importers  # loads numpy

    importers.check_supported(_json(remotes, "config.json"))


def _texts(remotes: Mapping[str, Remote]) -> Creation:
    template, system = (_small(remotes, file).decode("utf-8-sig", "replace") for file in ("template", "system"))
    return Creation(template=template, system=system, parameters=_json(remotes, "params"))


def _json(remotes: Mapping[str, Remote], file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_small(remotes, file) or b"{}"))
    except (ValueError, TypeError) as error:
        raise InvalidRequestError(f"the repository's {file} is not a JSON object: {error}") from error


def _small(remotes: Mapping[str, Remote], file: str) -> bytes:
    remote = remotes.get(file)
    if remote and remote.size > MAX_DOCUMENT_BYTES:
        raise InvalidRequestError(f"the repository's {file} has {remote.size} bytes; the limit is {MAX_DOCUMENT_BYTES}")
    return remote.read(0, remote.size) if remote else b""
