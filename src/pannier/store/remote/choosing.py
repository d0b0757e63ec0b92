"""Which files of a Hugging Face repository a tag stands for."""

import re
from collections.abc import Sequence
from contextlib import suppress

from pannier.errors import InvalidRequestError, NotFoundError
from pannier.store.create.quantizing import quantization_named
from pannier.store.create.sources import checkpoint_files, is_head, is_side_file, parts_of
from pannier.store.names import DEFAULT_TAG

TEXT_FILES = ("template", "system", "params")  # with which a repository can set those layers

_MODEL_ORDER = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_PROJECTOR_ORDER = ("F16", "BF16", "Q8_0", "F32")
_HEAD_ORDER = ("Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16")  # a draft has to be quick, and need not be exact
_QUANTIZATION = re.compile(r"(?<![A-Z0-9])([IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|[A-Z]+FP4)(?![A-Z0-9])")


def choose(names: Sequence[str], tag: str) -> list[str]:
    """A GGUF (all its parts, a projector and an MTP head) if one fits the tag; otherwise a safetensors checkpoint."""
    ggufs = sorted({parts_of(name)[0] for name in names if name.lower().endswith(".gguf")})
    projectors = [name for name in ggufs if is_projector(name)]
    models = [name for name in ggufs if name not in projectors and not is_side_file(name)]
    fitting = _preferred(models, _MODEL_ORDER) if tag.lower() == DEFAULT_TAG else _tagged(models, tag)
    if fitting:
        heads = [name for name in ggufs if is_head(name) and parts_of(name) == [name] and name not in projectors]
        head = _preferred(heads, _HEAD_ORDER)[:1]
        return [*parts_of(fitting[0]), *_preferred(projectors, _PROJECTOR_ORDER)[:1], *head]
    if checkpoint := checkpoint_files(names):
        return checkpoint
    if models:
        known = sorted({_quantization(name) or name.rpartition("/")[2] for name in models})
        raise NotFoundError(f"this repository has no GGUF for the tag '{tag}'; its tags are {', '.join(known)}")
    if ggufs:
        raise InvalidRequestError(
            f"this repository has only files that go with another model, such as {ggufs[0]}; pull that model instead"
        )
    raise InvalidRequestError("this repository has no GGUF and no safetensors model; look for a GGUF version of it")


def tags(names: Sequence[str]) -> list[str]:
    """For each GGUF that `choose` can give, its quantization or, where another file has that tag, its name."""
    found: dict[str, str] = {}
    for name in sorted({parts_of(name)[0] for name in names if name.lower().endswith(".gguf")}):
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name.rpartition("/")[2], flags=re.IGNORECASE)
        for tag in filter(None, (_quantization(name), stem)):
            with suppress(NotFoundError, InvalidRequestError):
                if choose(names, tag)[0] == name:
                    found.setdefault(name, tag)
    return list(found.values())


def import_type(tag: str) -> str | None:
    """The type that a checkpoint is imported as; None leaves it to the importer."""
    return None if tag.lower() == DEFAULT_TAG else quantization_named(tag)


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def _tagged(names: list[str], tag: str) -> list[str]:
    """The files whose name ends in the tag, then those of that quantization; the plainest name first."""
    ending = re.compile(rf"(^|[-_./]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE)
    exact = [name for name in names if _quantization(name) == tag.upper()]
    return sorted(exact or filter(ending.search, names), key=len)


def _preferred(names: list[str], order: Sequence[str]) -> list[str]:
    ranks = {quantization: rank for rank, quantization in enumerate(order)}
    return sorted(names, key=lambda name: (ranks.get(_quantization(name), len(order)), len(name)))


def _quantization(name: str) -> str:
    found: list[str] = _QUANTIZATION.findall(name.upper())
    return found[-1] if found else ""
