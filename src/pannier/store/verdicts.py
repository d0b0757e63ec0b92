"""Whether a model can run here, as far as its headers tell."""

from pannier.errors import InvalidRequestError
from pannier.store import drafts, engine_support
from pannier.store.header import Header
from pannier.store.layouts import rules
from pannier.store.layouts.rewrite import Rewrite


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
    if complaint := engine_support.complaint(header, projector, rewrites):
        raise InvalidRequestError(f"model '{name}' cannot run: {complaint}")
    return sum(piece.size for rewrite in rewrites.values() for piece in rewrite.tensors.values())
