"""Qwen3.5's MTP head. Ollama keeps the checkpoint's names for its tensors, and llama.cpp reads a last layer."""

import re
from dataclasses import replace

from pannier.store.layouts.rewrite import Piece, Rewrite, joined, widened

_LAYER = "mtp.layers.0."
_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "embed_tokens": "embed_tokens",
    "shared_head.head": "shared_head_head",
    "norm": "shared_head_norm",
    "shared_head.norm": "shared_head_norm",
}
_REQUIRED = {f"nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm")}
_EXPERT = re.compile(r"mlp\.experts\.\d+\.(gate|up|down)_proj\.weight")


def move_qwen35_head(rewrite: Rewrite) -> None:
    """A head that is not whole is left where it is, since llama.cpp would refuse the model with it."""
    tensors, count = rewrite.tensors, rewrite.source.of_architecture("block_count")
    if any(".nextn." in name or name.startswith("mtp.layers.1.") for name in tensors):
        return
    last = _under(f"blk.{count - 1}.", tensors)  # it has full attention, like the head
    layer = _with_joined_experts(_under(_LAYER, tensors))
    own = {f"nextn.{new}.weight": piece for old, new in _NAMES.items() if (piece := tensors.get(f"mtp.{old}.weight"))}
    is_whole = all(name in layer and layer[name].shape == piece.shape for name, piece in last.items())
    if not (last and is_whole and own.keys() >= _REQUIRED):
        return
    for name, piece in ({name: layer[name] for name in last} | own).items():
        is_norm = name.endswith("norm.weight")  # the checkpoint's are less one
        tensors[f"blk.{count}.{name}"] = widened(piece, lambda values: values + 1) if is_norm else piece
    rewrite.set({"block_count": count + 1, "nextn_predict_layers": 1})


def _under(prefix: str, tensors: dict[str, Piece]) -> dict[str, Piece]:
    return {name.removeprefix(prefix): piece for name, piece in tensors.items() if name.startswith(prefix)}


def _with_joined_experts(layer: dict[str, Piece]) -> dict[str, Piece]:
    experts: dict[str, list[Piece]] = {}
    for name in sorted(layer, key=lambda name: (len(name), name)):  # so that 9 comes before 10
        if match := _EXPERT.fullmatch(name):
            piece = layer[name]
            experts.setdefault(f"ffn_{match[1]}_exps.weight", []).append(replace(piece, shape=(*piece.shape, 1)))
    return layer | {name: joined(pieces) for name, pieces in experts.items()}
