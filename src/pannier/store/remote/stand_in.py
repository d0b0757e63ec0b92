"""Sparse files with the true headers of a model that is not downloaded. A dry run cannot tell them from the model."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from pannier.errors import InvalidRequestError
from pannier.planner.plan import Files
from pannier.settings import Settings
from pannier.store import merging, shards
from pannier.store.create.sources import is_checkpoint, is_head
from pannier.store.header import Header, parse_header, read_header, read_range
from pannier.store.layouts import rules, writing
from pannier.store.names import Name
from pannier.store.remote import HUB_HOSTS
from pannier.store.remote.choosing import TEXT_FILES, import_type, is_projector
from pannier.store.remote.download import Remote
from pannier.store.remote.previews import hollow_checkpoint, sparse
from pannier.store.remote.pulling import remote_name
from pannier.store.remote.registry import Registry
from pannier.store.remote.web import Policy


def stand_in(name: str, settings: Settings, folder: Path) -> Files:
    """Write the stand-ins into `folder`. A name that starts with http:// is asked for over plain HTTP."""
    policy = Policy(settings.allowed_registries, insecure=name.startswith("http://"))
    parsed = remote_name(name, policy)
    files = (_from_hub if parsed.host.lower() in HUB_HOSTS else _from_registry)(parsed, policy, folder)
    return _adapted(files, str(parsed), folder)


def _from_registry(name: Name, policy: Policy, folder: Path) -> Files:
    with closing(Registry(name, policy)) as registry:
        manifest = registry.published().manifest
        weights, projectors, adapters = (
            [registry.blob(layer) for layer in manifest.of_kind(kind)] for kind in ("model", "projector", "adapter")
        )
        is_split = len(weights) > 1 and shards.is_shard(parse_header(weights[0].read, weights[0].size))
        return Files(
            _hollow(weights if is_split else weights[-1:], folder),
            _hollow(projectors[:1], folder) if projectors else None,
            tuple(_hollow([adapter], folder) for adapter in adapters),
        )


def _from_hub(name: Name, policy: Policy, folder: Path) -> Files:
    from pannier.store.remote.hub import Hub  # huggingface_hub is slow to import

    with closing(Hub(name, policy)) as hub:
        remotes = hub.files()
        if is_checkpoint(remotes):
            return _from_checkpoint(remotes, import_type(name.tag), folder)
        ggufs = {file: remote for file, remote in remotes.items() if file not in TEXT_FILES and not is_head(file)}
        projectors = [ggufs.pop(file) for file in list(ggufs) if is_projector(file)]
        return Files(_hollow(list(ggufs.values()), folder), _hollow(projectors, folder) if projectors else None)


def _from_checkpoint(remotes: dict[str, Remote], quantization: str | None, folder: Path) -> Files:
    from pannier.store import importers  # loads numpy
    from pannier.store.remote.hub_pulling import check_importable

    if quantization not in (None, *importers.QUANTIZATIONS):
        raise InvalidRequestError(
            f"the tensor types of {quantization} are not known until the checkpoint is quantized; "
            f"plan it as one of {', '.join(importers.QUANTIZATIONS)}, plan a GGUF version of it, or pull it first"
        )
    check_importable(remotes)
    source = hollow_checkpoint(remotes, folder / "checkpoint")
    weights, *projector = map(str, importers.outline(source, folder, quantization))
    return Files(weights, next(iter(projector), None))


def _hollow(parts: list[Remote], folder: Path) -> str:
    """One sparse GGUF for a file, or for the parts of a split one."""
    path = folder / f"{parts[0].key}.gguf"
    path.touch()

    def read_and_keep(offset: int, length: int) -> bytes:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data := parts[0].read(offset, length))
        return data

    headers = [parse_header(read_and_keep, parts[0].size), *(parse_header(part.read, part.size) for part in parts[1:])]
    return sparse(path, *merging.merged_header(headers, partial(read_range, path)))


def _adapted(files: Files, name: str, folder: Path) -> Files:
    """As `layouts.runnable` would leave the files, without the tensors."""
    made = {"weights": files.weights}
    sources: dict[str, Callable[[Header, str], rules.Makers]] = {
        files.weights: partial(rules.weights_makers, has_projector=files.projector is not None)
    }
    if files.projector:
        sources[files.projector] = rules.projector_makers
    for path, makers_for in sources.items():
        header, read = read_header(path), partial(read_range, Path(path))
        with rules.expected(header, name):
            for part, make in makers_for(header, name).items():
                made[part] = sparse(folder / f"{part}.gguf", *writing.encode(make(header), read))
    return Files(made["weights"], made.get("projector", files.projector), files.adapters)
