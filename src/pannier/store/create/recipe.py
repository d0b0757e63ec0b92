"""What a Modelfile asks for: the fields of /api/create, and the files to upload first. Runs in the client."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pannier import options
from pannier.errors import InvalidRequestError
from pannier.store.create.modelfile import Instruction, ModelfileError, parse
from pannier.store.create.sources import checkpoint_files, is_side_file, parts_of
from pannier.store.header import read_range

MAX_BYTES = 64 << 20

_ROLES = ("system", "user", "assistant")
_RETIRED = {
    "penalize_newline", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock", "mirostat", "mirostat_tau",
    "mirostat_eta", "tfs_z", "numa",
}  # fmt: skip
_LOOKS_LIKE_PATH = re.compile(
    r"^([./~]|[a-z]:/)|\\|^(?!(hf|huggingface)\.co/)[^:]*\.(gguf|safetensors|bin)$", re.IGNORECASE
)


@dataclass(slots=True)
class Recipe:
    fields: dict[str, Any] = field(default_factory=dict)
    # By field of /api/create ("files", "adapters", "draft_files"): each file's name there, and where it is here.
    uploads: dict[str, dict[str, Path]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_recipe(path: Path) -> Recipe:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(b"GGUF") or len(data) > MAX_BYTES:
        raise InvalidRequestError(f"{path} is not a Modelfile; write one that says FROM {path.absolute()}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ModelfileError(line, "this is not UTF-8 text; save the Modelfile as UTF-8") from error
    return parse_recipe(text, path.parent)


def parse_recipe(text: str, folder: Path) -> Recipe:
    """Paths in `text` are relative to `folder`."""
    recipe = Recipe()
    for instruction in parse(text):
        try:
            _apply(recipe, instruction, folder)
        except InvalidRequestError as error:
            raise ModelfileError(instruction.line, str(error)) from error
    if "from" not in recipe.fields and "files" not in recipe.uploads:
        raise InvalidRequestError("the Modelfile has no FROM line; add one that names a model, a GGUF or a folder")
    return recipe


def _apply(recipe: Recipe, instruction: Instruction, folder: Path) -> None:
    keyword, value, key, _ = instruction
    match keyword:
        case "FROM" if not _LOOKS_LIKE_PATH.search(value) and not _find(value, folder):
            recipe.fields["from"] = value
        case "FROM":
            add_files(recipe.uploads.setdefault("files", {}), value, folder)
        case "DRAFT":
            add_files(recipe.uploads.setdefault("draft_files", {}), value, folder)
        case "ADAPTER":
            add_files(recipe.uploads.setdefault("adapters", {}), value, folder)
        case "PARAMETER" if key in _RETIRED:
            recipe.warnings.append(f"(line {instruction.line}): parameter {key} no longer exists and is ignored")
        case "PARAMETER":
            parameters, parsed = recipe.fields.setdefault("parameters", {}), options.parse(key, value)
            parameters[key] = parameters.get(key, []) + parsed if isinstance(parsed, list) else parsed
        case "MESSAGE" if key not in _ROLES:
            raise InvalidRequestError(f"a message's role must be one of {', '.join(_ROLES)}, not {key[:40]!r}")
        case "MESSAGE":
            recipe.fields.setdefault("messages", []).append({"role": key, "content": value})
        case "CAPABILITY":
            recipe.fields.setdefault("capabilities", []).append(value.lower())
        case "LICENSE":
            recipe.fields.setdefault("license", []).append(value)
        case _:
            recipe.fields[keyword.lower()] = value


def _find(value: str, folder: Path) -> Path | None:
    # A Modelfile written on Windows has backslashes.
    paths = (folder / os.path.expanduser(text) for text in (value, value.replace("\\", "/")))  # noqa: PTH111 (never raises)
    return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110 (never raises)


def add_files(files: dict[str, Path], value: str, folder: Path) -> None:
    path = _find(value, folder)
    if path is None:
        raise InvalidRequestError(f"there is no file or folder {value!r}; paths start from the Modelfile's folder")
    for name, file in _files_at(path).items():
        if not file.is_file():
            raise InvalidRequestError(f"{name} is missing; put every part of a split GGUF in one folder")
        files[name if files.get(name, file) == file else f"{len(files)}/{name}"] = file


def _files_at(path: Path) -> dict[str, Path]:
    if path.suffix == ".safetensors" and path.is_file():
        path = path.parent  # the weights are nothing without the files beside them
    if not path.is_dir():
        return {name: path.with_name(name) for name in parts_of(path.name)}
    found = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*.json"))]
    ggufs = [name for name in sorted(found) if name.lower().endswith(".gguf")]
    ggufs = ggufs or [name for name in sorted(found) if name.endswith(".bin") and _is_gguf(path / name)]
    names = checkpoint_files(found) or [name for name in ggufs if not is_side_file(name)] or ggufs
    if not names:
        raise InvalidRequestError(f"the folder {path} has no .safetensors or .gguf files; PyTorch files cannot be read")
    return {name: path / name for name in names}


def _is_gguf(path: Path) -> bool:
    with suppress(OSError):
        return read_range(path, 0, 4) == b"GGUF"
    return False
