"""Whether a model can run here, as far as its headers tell."""

import os
from contextlib import closing, suppress
from functools import cache

import msgspec

from pannier import llama_build
from pannier.child import Child, ChildFailedError
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.errors import InvalidRequestError, PannierError
from pannier.store import drafts
from pannier.store.header import Header
from pannier.store.layouts import rules
from pannier.store.layouts.rewrite import Rewrite

DEADLINE_S = 120


def require_runnable(name: str, header: Header, projector: Header | None) -> int:
    """Raise with the reason if it cannot run. Return the bytes of tensors that its first load copies to adapt them."""
    sources = [(header, rules.weights_makers(header, name, has_projector=projector is not None))]
    if projector:
        sources.append((projector, rules.projector_makers(projector, name)))
    rewrites: dict[str, Rewrite] = {}
    for source, makers in sources:
        with rules.expected(source, name):
            rewrites |= {part: make(source) for part, make in makers.items()}
    architecture = rewrites["weights"].architecture if "weights" in rewrites else header.architecture
    if architecture in (*drafts.ASSISTANTS, *drafts.UNDRIVEN):
        raise InvalidRequestError(
            f"model '{name}' is a draft ({architecture}), which only speeds up another model; pull that model instead"
        )
    if architecture == "clip":
        raise InvalidRequestError(f"model '{name}' is only a projector; pull the model that it belongs to")
    if complaint := _engine_complaint(architecture):
        raise InvalidRequestError(f"model '{name}' cannot run: {complaint}")
    return sum(piece.size for rewrite in rewrites.values() for piece in rewrite.tensors.values())


@cache
def _engine_complaint(architecture: str) -> str:
    """Empty also where there is no engine yet or it does not answer, which says nothing of the model."""
    environment = PROCESS_ENVIRONMENT | os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with suppress(PannierError, ChildFailedError, OSError):
        if llama_build.has_engine():
            with closing(Child("pannier.engine.programs.architectures", environment)) as child:
                return msgspec.json.decode(child.ask(architecture, DEADLINE_S), type=str)
    return ""
