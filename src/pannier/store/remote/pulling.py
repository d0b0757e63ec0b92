"""Brings a model into the store."""

from contextlib import closing, suppress

from pannier.errors import InvalidRequestError
from pannier.store import disk
from pannier.store.manifest import MANIFEST_TYPE, Layer
from pannier.store.names import Name, parse_name
from pannier.store.progress import Progress, Report, tell
from pannier.store.remote import HUB_HOSTS, download, previews
from pannier.store.remote.registry import Published, Registry
from pannier.store.remote.web import Policy
from pannier.store.store import MissingBlobError, Store


def pull(store: Store, model: str, policy: Policy, report: Report) -> None:
    name = remote_name(model, policy)
    if name.host.lower() in HUB_HOSTS:
        from pannier.store.remote import hub_pulling  # huggingface_hub is slow to import

        return hub_pulling.pull(store, name, policy, report)
    with closing(Registry(name, policy)) as registry:
        report(Progress("pulling manifest"))
        published = registry.published()
        with suppress(MissingBlobError):  # a model that shared a blob was deleted meanwhile: fetch that too
            return _pull_layers(store, registry, published, report)
        return _pull_layers(store, registry, published, report)


def remote_name(model: str, policy: Policy) -> Name:
    if model.startswith("http://") and not policy.insecure:
        raise InvalidRequestError("insecure protocol http; add --insecure if you mean it")
    return parse_name(model)


def _pull_layers(store: Store, registry: Registry, published: Published, report: Report) -> None:
    remotes = {layer: registry.blob(layer) for layer in published.manifest.blobs}
    absent = {remote for layer, remote in remotes.items() if not store.blobs.has(layer)}
    store.blobs.staging.mkdir(parents=True, exist_ok=True)
    needed = sum(download.missing_bytes(each, download.folder_for(store.blobs, each.key)) for each in absent)
    disk.require_space(store.blobs.folder, needed)
    weights, projectors = (
        [remotes[layer] for layer in published.manifest.of_kind(kind)] for kind in ("model", "projector")
    )
    if absent.intersection(weights + projectors):
        previews.require_runnable(str(registry.name), weights, projectors)
    for layer, remote in remotes.items():
        _pull_blob(store, layer, remote, report)
    report(Progress("verifying sha256 digest"))  # each was verified before it got its name; clients expect the line
    report(Progress("writing manifest"))
    if published.child:
        store.blobs.add_bytes(published.child, MANIFEST_TYPE)
    tell(report, store.put(registry.name, published.document))


def _pull_blob(store: Store, layer: Layer, remote: download.Remote, report: Report) -> None:
    with download.claimed(store.blobs, remote.key, [remote], report) as folder:
        if not store.blobs.is_intact(layer.digest):
            store.blobs.add_file(download.download(remote, folder, report), layer.media_type, remote.digest)
    report(remote.progress(remote.size))
