"""Which files of a folder or a repository make up a model, judged by their names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_WEIGHTS = ("model*.safetensors", "consolidated*.safetensors", "adapter_model*.safetensors")
_DRAFT = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark|draft)[-_/]", re.IGNORECASE)
_IMPORTANCE_MATRIX = re.compile(r"(^|/)imatrix|imatrix\.gguf$", re.IGNORECASE)
_COMPANIONS = re.compile(r"[^/.][^/]*\.(json|jinja)|tokenizer\.model|vocab\.txt|merges\.txt|\d+_\w+/config\.json")


def parts_of(name: str) -> list[str]:
    """All parts of the split GGUF that `name` is one of; otherwise `name` alone."""
    if match := _PART.fullmatch(name):
        stem, count, suffix = match.groups()
        return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]
    return [name]


def is_side_file(name: str) -> bool:
    """Whether a GGUF is a draft for speculation or an importance matrix, which are published beside a model."""
    return bool(_DRAFT.search(name) or _IMPORTANCE_MATRIX.search(name))


def is_head(name: str) -> bool:
    """Whether a GGUF is a model's MTP head, in a file of its own."""
    return name.lower().endswith(".gguf") and any(found[2].lower() == "mtp" for found in _DRAFT.finditer(name))


def is_checkpoint(names: Iterable[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """The weights of a safetensors checkpoint, after the small files that describe them. Empty if there are none."""
    names = sorted(name for name in names if not re.search(r"[\\:]", name))  # they become paths, also on Windows
    for pattern in _WEIGHTS:
        if weights := [name for name in names if "/" not in name and fnmatchcase(name, pattern)]:
            return [name for name in names if _COMPANIONS.fullmatch(name)] + weights
    return []
