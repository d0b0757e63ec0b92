"""Turns the files that a user brought (GGUFs, split or whole, or a safetensors checkpoint) into layers."""

import hashlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pannier.errors import InvalidRequestError
from pannier.store import disk, merging, shards
from pannier.store.blobs import Blobs
from pannier.store.create.quantizing import ensure_engine, quantize
from pannier.store.create.sources import is_checkpoint, parts_of
from pannier.store.header import Header, HeaderError, read_header
from pannier.store.manifest import LAYER_PREFIX, Layer
from pannier.store.progress import Meter, Progress, Report


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    digest: str | None = None  # if its bytes are known to have it


@dataclass(frozen=True, slots=True)
class LayerMaker:
    """Files that are not yet blobs are consumed: they are moved into the store or, once merged, deleted."""

    blobs: Blobs
    folder: Path  # for what is made on the way
    report: Report
    import_as: str | None = "F16"  # the type for safetensors when none is asked for; None leaves it to the importer

    def layers(self, files: Mapping[str, File], quantization: str | None = None) -> list[Layer]:
        ggufs = self._convert(files, quantization) if is_checkpoint(files) else self._whole_ggufs(files)
        kinds = [kind_of(_header(name, file)) for name, file in ggufs.items()]
        if kinds.count("model") > 1:
            names = ", ".join(name for name, kind in zip(ggufs, kinds, strict=True) if kind == "model")
            raise InvalidRequestError(f"these files are {kinds.count('model')} models ({names}); name one of them")
        return [self.layer(file, kind, quantization) for file, kind in zip(ggufs.values(), kinds, strict=True)]

    def adapters(self, files: Mapping[str, File], base: Header) -> list[Layer]:
        ggufs = self._convert_adapter(files, base) if is_checkpoint(files) else files
        for name, file in ggufs.items():
            header = _header(name, file)
            if (kind := kind_of(header)) != "adapter":
                raise InvalidRequestError(f"{name} is a {kind}, not an adapter; name it with FROM instead")
            if header.architecture != base.architecture:
                raise InvalidRequestError(
                    f"{name} is for {header.architecture} but the model is {base.architecture}; use the model it tunes"
                )
        return [self.layer(file, "adapter", None) for file in ggufs.values()]

    def layer(self, file: File, kind: str, quantization: str | None) -> Layer:
        if quantization and kind == "model" and read_header(file.path).file_type != quantization:
            return self.quantized([file.path], quantization)
        if file.digest and self._is_blob(file):
            self.report(Progress(f"using existing layer {file.digest}"))
            return Layer(LAYER_PREFIX + kind, file.digest, file.path.stat().st_size)
        layer = self.blobs.add_file(file.path, LAYER_PREFIX + kind, file.digest)
        self.report(Progress(f"creating new layer {layer.digest}"))
        return layer

    def quantized(self, paths: Sequence[Path], quantization: str) -> Layer:
        """One layer from a GGUF, or from the shards of a split one."""
        header, source, target = shards.read(paths), paths[0], self._new_folder() / "quantized.gguf"
        if len(paths) > 1:  # llama.cpp finds the other shards by their names
            names = parts_of(f"model-00001-of-{len(paths):05}.gguf")
            source = self._linked(dict(zip(names, map(File, paths), strict=True))) / names[0]
        ensure_engine(self.report)
        meter = self._meter(f"quantizing {header.file_type} model to {quantization}")
        quantize(source, header, target, quantization, meter)
        return self.layer(File(target), "model", None)

    def _whole_ggufs(self, files: Mapping[str, File]) -> dict[str, File]:
        headers = {name: _header(name, file) for name, file in files.items()}
        self.report(Progress("parsing GGUF"))
        whole = {name: file for name, file in files.items() if not shards.is_shard(headers[name])}
        splits: dict[str, list[str]] = {}
        for name in sorted(files.keys() - whole.keys()):
            # Blobs, which `show --modelfile` names, have no numbers in their names.
            splits.setdefault(parts_of(name)[0] if len(parts_of(name)) > 1 else "", []).append(name)
        for first, names in splits.items():
            if not first:
                names.sort(key=lambda name: str(headers[name].metadata.get("split.no")).zfill(5))
            whole[names[0]] = self._merge([files[name] for name in names])
        return whole

    def _merge(self, parts: list[File]) -> File:
        self.report(Progress(f"merging {len(parts)} parts"))
        consume, sizes = not any(map(self._is_blob, parts)), [part.path.stat().st_size for part in parts]
        disk.require_space(self.folder, max(sizes) if consume else sum(sizes))
        target = self._new_folder() / "merged.gguf"
        merging.merge([part.path for part in parts], target, consume=consume)
        return File(target)

    def _convert(self, files: Mapping[str, File], quantization: str | None) -> dict[str, File]:
        from pannier.store import importers  # loads numpy

        if "config.json" not in files:
            raise InvalidRequestError("these safetensors have no config.json; name the whole folder of a model")
        source, target = self._linked(files), self._new_folder()
        disk.require_space(target, sum(file.path.stat().st_size for file in files.values()))
        wanted = quantization or self.import_as
        first_type = wanted if wanted in (None, *importers.QUANTIZATIONS) else "F16"
        paths = importers.convert(source, target, first_type, self._meter("converting model"))
        return {path.name: File(path) for path in paths}

    def _convert_adapter(self, files: Mapping[str, File], base: Header) -> dict[str, File]:
        from pannier.store import importers

        own = {name.removeprefix("adapter_"): file for name, file in files.items() if name.startswith("adapter_")}
        others = [
            name for name in files if name.endswith((".gguf", ".safetensors")) and not name.startswith("adapter_")
        ]
        if others or not {"config.json", "model.safetensors"} <= own.keys():
            raise InvalidRequestError(
                "an adapter in safetensors must be one folder with adapter_config.json and adapter_model.safetensors; "
                "to use several, add each in a model of its own, FROM the one before"
            )
        self.report(Progress("converting adapter"))
        target = self._new_folder() / "adapter.gguf"
        importers.convert_adapter(self._linked(own), base, target)
        return {target.name: File(target)}

    def _linked(self, files: Mapping[str, File]) -> Path:
        """A folder in which the files have their own names."""
        folder = self._new_folder()
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _link(folder / name, file.path)
        return folder

    def _is_blob(self, file: File) -> bool:
        return file.path.parent == self.blobs.folder

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _meter(self, status: str) -> Meter:
        return Meter(self.report, status, f"sha256:{hashlib.sha256(status.encode()).hexdigest()}")


def kind_of(header: Header) -> str:
    declared = header.metadata.get("general.type")
    if declared == "adapter":
        return "adapter"
    has_encoder = any(re.search(r"\.(vision|audio)\.block_count$", key) for key in header.metadata)
    if declared in ("projector", "mmproj") or (has_encoder and header.of_architecture("block_count") is None):
        return "projector"
    return "model"


def _header(name: str, file: File) -> Header:
    try:
        return read_header(file.path)
    except HeaderError as error:
        raise HeaderError(f"{name}: {error}") from error


def _link(link: Path, target: Path) -> None:
    try:
        link.symlink_to(target.absolute())
    except OSError:  # Windows keeps symbolic links for administrators
        link.hardlink_to(target)
