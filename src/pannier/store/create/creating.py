"""Makes a model from another, from uploaded files, or from both."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from pannier import options
from pannier.errors import InvalidRequestError
from pannier.store import shards
from pannier.store.blobs import Blobs
from pannier.store.create.layers import File, LayerMaker
from pannier.store.create.quantizing import quantization_named
from pannier.store.header import Header, read_header
from pannier.store.manifest import CONFIG_TYPE, LAYER_PREFIX, Config, Layer, Manifest, digest_hex
from pannier.store.model import MAX_TEXT_LAYER_BYTES, StoredModel
from pannier.store.names import Name, parse_name
from pannier.store.progress import Progress, Report, tell
from pannier.store.store import Store

_REPEATABLE = ("adapter", "license")


class Info(Struct, frozen=True):
    """What the creator knows better than the header."""

    capabilities: tuple[str, ...] | None = None
    model_family: str = ""
    base_name: str = ""
    file_type: str = msgspec.field(name="quantization_level", default="")
    model_type: str = msgspec.field(name="parameter_size", default="")
    context_length: int = 0
    embedding_length: int = 0


class Creation(Struct, frozen=True, kw_only=True):
    """The body of /api/create."""

    model: str = ""
    name: str = ""  # the older spelling of `model`
    parent: str = msgspec.field(name="from", default="")
    files: dict[str, str] = {}  # file name to the digest of an uploaded blob
    adapters: dict[str, str] = {}
    draft_files: dict[str, str] = {}
    template: str = ""
    system: str = ""
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    license: str | list[str] = []
    capabilities: tuple[str, ...] = ()
    parameters: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []
    quantize: str = ""
    quantization: str = ""  # the older spelling of `quantize`
    draft_quantize: str = ""
    info: Info = Info()
    stream: bool = True

    def check(self) -> None:
        """Refuse what can be refused without looking at a file."""
        parse_name(self.model or self.name)
        if not self.parent and not self.files:
            raise InvalidRequestError("neither 'from' or 'files' was specified; name a model, or upload its files")
        for name, digest in (*self.files.items(), *self.adapters.items(), *self.draft_files.items()):
            digest_hex(digest)
            if not re.fullmatch(r"[^\\:\0]{1,240}", name) or {"", ".", ".."} & set(name.split("/")):
                raise InvalidRequestError(f"invalid file name {name[:100]!r}: file path must be relative")
        for message in self.messages:
            role, content = message.get("role"), message.get("content")
            if not (role and isinstance(role, str) and isinstance(content, str | None)):
                raise InvalidRequestError("a message needs a role, such as user or assistant, and text as its content")
        if self.requires and not re.fullmatch(r"v?\d+(\.\d+){0,2}([-+][\w.+-]+)?", self.requires):
            raise InvalidRequestError(f"requires must be a version such as 0.14.0, not {self.requires[:40]!r}")
        options.check(self.parameters)
        for text in (self.quantize or self.quantization, self.draft_quantize):
            _quantization(text)


def create(store: Store, creation: Creation, report: Report) -> None:
    parent = store.get(creation.parent) if creation.parent else None
    with store.blobs.scratch() as folder:
        layers = _weights(creation, parent, LayerMaker(store.blobs, folder, report))
    finish(store, parse_name(creation.model or creation.name), layers, creation, report, parent=parent)


def finish(
    store: Store,
    name: Name,
    layers: list[Layer],
    creation: Creation,
    report: Report,
    *,
    parent: StoredModel | None = None,
    source: str = "",
) -> None:
    """Add the text layers and the config to `layers`, and write the manifest."""
    for kind, data in _texts(creation, parent):
        if len(data) > MAX_TEXT_LAYER_BYTES:
            raise InvalidRequestError(f"the {kind} has {len(data)} bytes; the limit is {MAX_TEXT_LAYER_BYTES}")
        layer = store.blobs.add_bytes(data, LAYER_PREFIX + kind)
        report(Progress(f"creating new layer {layer.digest}"))
        layers = _with(layers, [layer])
    config = structs.replace(_config(store.blobs, layers, creation, parent), source=source)
    manifest = Manifest(config=store.blobs.add_bytes(msgspec.json.encode(config), CONFIG_TYPE), layers=tuple(layers))
    report(Progress("writing manifest"))
    tell(report, store.put(name, msgspec.json.encode(manifest)))


def _weights(creation: Creation, parent: StoredModel | None, maker: LayerMaker) -> list[Layer]:
    """The parent's layers, with those of the uploaded files added."""
    quantization = _quantization(creation.quantize or creation.quantization)
    layers = [structs.replace(each, origin=parent.name) for each in parent.manifest.layers or ()] if parent else []
    if creation.files:
        layers = _with(layers, maker.layers(_uploaded(creation.files, maker.blobs), quantization))
    paths = _weight_paths(maker.blobs, layers)
    if not paths:
        raise InvalidRequestError("there are no weights here, only a projector or an adapter; add the model's GGUF")
    header = shards.read(paths)
    if quantization and header.file_type != quantization:
        layers = _with(layers, [maker.quantized(paths, quantization)])
    if creation.adapters:
        layers = _with(layers, maker.adapters(_uploaded(creation.adapters, maker.blobs), header))
    if creation.draft_files:
        drafts = maker.layers(_uploaded(creation.draft_files, maker.blobs), _quantization(creation.draft_quantize))
        layers = _with(layers, [structs.replace(drafts[0], media_type=LAYER_PREFIX + "draft")])
    return layers


def _weight_paths(blobs: Blobs, layers: list[Layer]) -> tuple[Path, ...]:
    return shards.of_model([blobs.path(layer.digest) for layer in layers if layer.kind == "model"])


def _quantization(text: str) -> str | None:
    return quantization_named(text) if text else None


def _uploaded(digests: Mapping[str, str], blobs: Blobs) -> dict[str, File]:
    files = {}
    for name, given in digests.items():
        digest, path = f"sha256:{digest_hex(given)}", blobs.path(given)
        if blobs.size(digest) is None:
            raise InvalidRequestError(f"{name} was not uploaded; POST it to /api/blobs/{digest} first")
        if not blobs.is_intact(digest):
            path.unlink()  # or the client would again be told that it need not send the file
            raise InvalidRequestError(f"the store's copy of {name} was damaged; create the model again to replace it")
        files[name] = File(path, digest)
    return files


def _with(layers: list[Layer], added: Iterable[Layer]) -> list[Layer]:
    """A new layer replaces those of its kind, unless a model can have several."""
    for new in added:
        rivals = [old for old in layers if old.kind == new.kind]
        replaced = [old for old in rivals if new.kind not in _REPEATABLE or old.digest == new.digest]
        layers = [*(old for old in layers if old not in replaced), new]
    return sorted(layers, key=lambda layer: layer.kind != "model")


def _texts(creation: Creation, parent: StoredModel | None) -> list[tuple[str, bytes]]:
    licenses = [creation.license] if isinstance(creation.license, str) else creation.license
    texts = [("template", creation.template), ("system", creation.system), *(("license", text) for text in licenses)]
    found = [(kind, text.encode()) for kind, text in texts if text]
    if given := {key: value for key, value in creation.parameters.items() if value is not None}:
        parameters = (parent.parameters if parent else {}) | given | options.check(given)
        found.append(("params", msgspec.json.encode(parameters, order="sorted")))
    if creation.messages:
        messages = [
            each | {"role": each["role"].lower(), "content": each.get("content") or ""} for each in creation.messages
        ]
        found.append(("messages", msgspec.json.encode(messages)))
    return found


def _config(blobs: Blobs, layers: list[Layer], creation: Creation, parent: StoredModel | None) -> Config:
    config = parent.config if parent else Config()
    ggufs = [layer for layer in layers if layer.kind in ("model", "projector")]
    if not all(layer.origin for layer in ggufs):
        projectors = [read_header(blobs.path(layer.digest)) for layer in ggufs if layer.kind == "projector"]
        config = _described(config, [shards.read(_weight_paths(blobs, layers)), *projectors])
    if creation.draft_files:
        config = structs.replace(config, draft=None)
    chosen: dict[str, Any] = {
        "renderer": creation.renderer,
        "parser": creation.parser,
        "requires": creation.requires.lstrip("v"),
    }
    chosen |= structs.asdict(creation.info) | {"capabilities": creation.capabilities or creation.info.capabilities}
    return structs.replace(config, **{key: value for key, value in chosen.items() if value})


def _described(config: Config, headers: list[Header]) -> Config:
    return structs.replace(
        config,
        model_format="gguf",
        model_family=headers[0].architecture,
        model_families=tuple(dict.fromkeys(header.architecture for header in headers)),
        model_type=_parameter_size(headers[0].parameter_count),
        file_type=headers[0].file_type,
        architecture="amd64",
        os="linux",
    )


def _parameter_size(count: int) -> str:
    for unit, suffix, decimals in ((10**9, "B", 1), (10**6, "M", 2), (10**3, "K", 0)):
        if count >= unit:
            return f"{count / unit:.{decimals if count % unit else 0}f}{suffix}"
    return str(count)
