"""How to make a llama.cpp projector of the vision encoder that Ollama keeps inside the model's file."""

import math
from dataclasses import replace

from pannier.store.header import Header
from pannier.store.layouts.rewrite import Rewrite, Value, interleaved, joined, row, widened

_HALF: dict[str, Value] = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP: dict[str, Value] = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PATCHES = "v.patch_embd.weight"


def gemma3(source: Header) -> Rewrite:
    renames = {
        r"^v\.(patch|position)_embedding": r"v.\1_embd",
        r"^v\.post_layernorm": "v.post_ln",
        r"\.layer_norm(\d)": r".ln\1",
        r"\.attn_output": ".attn_out",
        r"\.mlp\.fc1": ".ffn_up",
        r"\.mlp\.fc2": ".ffn_down",
        r"^mm\.mm_": "mm.",
    }
    return _finished(_projector(source, "gemma3", "gelu", renames, _HALF))


def mistral3(source: Header) -> Rewrite:
    renames = {
        r"^v\.patch_conv": "v.patch_embd",
        r"^v\.encoder_norm": "v.pre_ln",
        r"\.attn_output": ".attn_out",
        r"\.attn_norm": ".ln1",
        r"\.ffn_norm": ".ln2",
        r"^mm\.linear_": "mm.",
        r"\.merging_layer": "",
        r"^mm\.norm": "mm.input_norm",
    }
    merge = source.of_architecture("spatial_merge_size", 2)
    defaults = {**_CLIP, "attention.layer_norm_epsilon": 1e-5, "spatial_merge_size": merge}
    rewrite = _projector(source, "pixtral", "silu", renames, defaults)
    for name, piece in rewrite.tensors.items():
        if name.endswith((".attn_q.weight", ".attn_k.weight")):
            rewrite.tensors[name] = interleaved(piece, source.of_architecture("vision.attention.head_count"))
    embeddings = {tensor.name: tensor for tensor in source.tensors}["token_embd.weight"]
    line_break = source.array("tokenizer.ggml.tokens").index("[IMG_BREAK]")
    rewrite.tensors["v.token_embd.img_break"] = widened(row(embeddings, line_break))
    return _finished(rewrite)


def qwen25vl(source: Header) -> Rewrite:
    renames = {
        r"^v\.merger\.ln_q": "v.post_ln",
        r"^v\.merger\.mlp": "mm",
        r"^v\.patch_embd_0\.weight": _PATCHES,
        r"^v\.patch_embd_1\.weight": f"{_PATCHES}.1",
    }
    period = (source.of_architecture("vision.fullatt_block_indexes") or [7])[0] + 1
    defaults = {**_CLIP, "image_size": 560, "window_size": 112, "n_wa_pattern": period}
    return _finished(_projector(source, "qwen2.5vl_merger", "silu", renames, defaults))


def qwen3vl(source: Header) -> Rewrite:
    """Qwen3.5 has the same encoder, without the taps for deep stacking."""
    taps = source.of_architecture("vision.deepstack_visual_indexes", [])
    renames = {
        r"^v\.pos_embed": "v.position_embd",
        r"^v\.patch_embed": "v.patch_embd",
        r"^v\.merger\.norm": "v.post_ln",
        r"^v\.merger\.linear_fc1": "mm.0",
        r"^v\.merger\.linear_fc2": "mm.2",
        r"\.mlp\.linear_fc1": ".ffn_up",
        r"\.mlp\.linear_fc2": ".ffn_down",
        r"\.norm(\d)": r".ln\1",
        **{rf"^v\.deepstack_merger\.{n}\.(linear_)?": f"v.deepstack.{layer}." for n, layer in enumerate(taps)},
    }
    rewrite = _projector(source, "qwen3vl_merger", "gelu", renames, _HALF)
    for query in [name for name in rewrite.tensors if ".attn_q." in name]:
        parts = [rewrite.tensors.pop(query.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        rewrite.tensors[query.replace("attn_q", "attn_qkv")] = joined(parts)
    patch, _, frames, planes = rewrite.tensors[_PATCHES].shape
    frame = replace(rewrite.tensors[_PATCHES], shape=(patch, patch, 3, planes // 3))
    rewrite.tensors[_PATCHES] = widened(frame, lambda values: values.reshape(planes, frames, -1)[:, 0])
    rewrite.tensors[f"{_PATCHES}.1"] = widened(frame, lambda values: values.reshape(planes, frames, -1)[:, 1])
    rewrite.default({"vision.image_size": patch * math.isqrt(rewrite.tensors["v.position_embd.weight"].shape[1])})
    return _finished(rewrite)


def _projector(
    source: Header, kind: str, activation: str, renames: dict[str, str], defaults: dict[str, Value]
) -> Rewrite:
    rewrite = Rewrite.of_vision(source)
    rewrite.rename(renames)
    rewrite.set({"projector_type": kind, "has_vision_encoder": True, f"use_{activation}": True})
    prefix = f"{source.architecture}."
    for key, stored in source.fields.items():
        if key.startswith(f"{prefix}vision.") and source.metadata[key]:  # the converter writes 0 for what it lacks
            rewrite.keys[f"clip.{key.removeprefix(prefix)}"] = stored
    derived: dict[str, Value] = {
        "projection_dim": source.of_architecture("embedding_length"),
        "feed_forward_length": rewrite.tensors["v.blk.0.ffn_up.weight"].shape[1],
        "attention.layer_norm_epsilon": 1e-6,
    }
    rewrite.default({f"vision.{key}": value for key, value in (derived | defaults).items()})
    return rewrite


def _finished(rewrite: Rewrite) -> Rewrite:
    """Some backends can only convolve and add these in F32."""
    for name in (_PATCHES, f"{_PATCHES}.1", "v.position_embd.weight"):
        if name in rewrite.tensors and not rewrite.tensors[name].rework:
            rewrite.tensors[name] = widened(rewrite.tensors[name])
    return rewrite
