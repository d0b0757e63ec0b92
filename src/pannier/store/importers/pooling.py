"""What the files of sentence-transformers say about turning a text's tokens into one vector."""

from typing import Annotated, Any

from gguf import PoolingType
from msgspec import Meta, Struct

from pannier.errors import InvalidRequestError
from pannier.store.importers.checkpoint import Checkpoint
from pannier.store.importers.configs import Count

_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Module(Struct):
    type: str
    path: str


class _Limit(Struct):
    max_seq_length: Count | None = None
    model_max_length: Annotated[float, Meta(ge=1)] | None = None  # 1e30 stands for no limit


def pooling(checkpoint: Checkpoint) -> PoolingType | None:
    """None for a checkpoint that sentence-transformers did not save as an embedder."""
    found = None
    for module in checkpoint.read("modules.json", list[_Module]) if checkpoint.has("modules.json") else []:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            found = _mode(checkpoint.read(f"{module.path}/config.json", dict[str, Any]))
        elif kind not in ("Transformer", "Normalize"):
            raise InvalidRequestError(f"the {kind} module in modules.json cannot be imported; use a GGUF of this model")
    return found


def trained_tokens(checkpoint: Checkpoint, positions: int) -> int:
    """Embedders are often tuned on fewer tokens than they have positions, and their reference cuts inputs there."""
    older = checkpoint.read_optional("sentence_bert_config.json", _Limit).max_seq_length
    newer = checkpoint.read_optional("tokenizer_config.json", _Limit).model_max_length
    return int(min(positions, older or newer or positions))


def _mode(config: dict[str, Any]) -> PoolingType:
    switched_on = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    mode = str(config.get("pooling_mode") or " and ".join(switched_on))
    if mode not in _MODES:
        raise InvalidRequestError(f"pooling by {mode!r} cannot be imported; only mean, CLS and last-token pooling can")
    return _MODES[mode]
