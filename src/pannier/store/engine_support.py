"""Whether the engine knows what a model's headers name. With none yet, the one that first use installs is meant."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cache
from importlib import resources
from typing import Any

import msgspec

from pannier import llama_build
from pannier.child import Child, ChildFailedError
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.errors import PannierError
from pannier.store.header import Field, Header
from pannier.store.layouts import tokens
from pannier.store.layouts.rewrite import Rewrite

DEADLINE_S = 120

_PROJECTOR_KEYS = ("clip.projector_type", "clip.vision.projector_type", "clip.audio.projector_type")


def complaint(header: Header, projector: Header | None, rewrites: Mapping[str, Rewrite]) -> str:
    """What the engine lacks and how to get it, or "". `rewrites` are the files that stand in for these, by part."""
    weights = _keys(header, rewrites.get("weights"))
    for kind, name in _names(weights, _keys(projector, rewrites.get("projector"))):
        if isinstance(name, str) and name and not _is_known(kind, name):
            return (
                f"llama.cpp does not know the {kind} {name[:80]!r}; "
                "update it with `pannier engine install --version latest`, then start the server again"
            )
    return ""


def _keys(header: Header | None, rewrite: Rewrite | None) -> Mapping[str, Any]:
    if not rewrite:
        return header.metadata if header else {}
    copied = rewrite.source.metadata
    return {key: copied.get(key) if isinstance(value, Field) else value for key, value in rewrite.keys.items()}


def _names(weights: Mapping[str, Any], projector: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "architecture", weights.get("general.architecture")
    yield "tokenizer", weights.get(tokens.MODEL)
    if weights.get(tokens.MODEL) == "gpt2":  # the other kinds pass over theirs
        yield "pre-tokenizer", weights.get(tokens.PRE)
    yield from (("projector", projector.get(key)) for key in _PROJECTOR_KEYS)


def _is_known(kind: str, name: str) -> bool:
    if llama_build.has_engine() and not (llama_build.installed_name() or "").startswith(f"{llama_build.pin().tag}-"):
        return engine_knows(kind, name)
    return name in pinned_names()[kind]


@cache
def pinned_names() -> dict[str, frozenset[str]]:
    data = resources.files("pannier").joinpath("llama_names.json").read_bytes()
    return msgspec.json.decode(data, type=dict[str, frozenset[str]])


@cache
def engine_knows(kind: str, name: str) -> bool:
    """True also where it does not answer, which says nothing of the model."""
    environment = PROCESS_ENVIRONMENT | os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with (
        suppress(PannierError, ChildFailedError, OSError),
        closing(Child("pannier.engine.programs.knowing", environment)) as child,
    ):
        return msgspec.json.decode(child.ask((kind, name), DEADLINE_S), type=bool)
    return True
