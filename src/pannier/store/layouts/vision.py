"""How to make a llama.cpp projector of the encoders that Ollama keeps inside the model's file."""

import itertools
import math
from dataclasses import replace

from pannier.store.header import Header
from pannier.store.layouts.rewrite import Rewrite, Value, interleaved, joined, row, whole, widened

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


def gemma4(source: Header) -> Rewrite:
    renames = {
        r"^model\.vision_tower\.std_": "v.std_",
        r"^a\.pre_encode\.out": "a.input_projection",
        r"^mm\.a\.fc": "a.pre_encode.out",
        r"^(a\..*)\.ln1\.": r"\1.attn_pre_norm.",
        r"^(a\..*)\.ln2\.": r"\1.attn_post_norm.",
        r"\.layer_pre_norm\.": ".ln2.",
        r"\.linear_pos\.": ".attn_k_rel.",
    }
    defaults: dict[str, Value] = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "image_size": 224}
    rewrite = _projector(source, "gemma4v", "gelu", renames, defaults)
    rewrite.keys["clip.vision.projector_type"] = rewrite.keys.pop("clip.projector_type")  # each encoder has its own
    if "v.clamp_data" in rewrite.tensors:
        _unpack_clamps(rewrite)
    if "a.input_projection.weight" in rewrite.tensors:
        _copy_keys(rewrite, "audio")
        rewrite.set({"has_audio_encoder": True, "audio.projector_type": "gemma4a"})
        rewrite.default(
            {
                "audio.num_mel_bins": 128,
                "audio.projection_dim": source.of_architecture("embedding_length"),
                "audio.feed_forward_length": rewrite.tensors["a.blk.0.ffn_up.weight"].shape[1],
                "audio.attention.layer_norm_epsilon": 1e-6,
            }
        )
    return _finished(rewrite)


def llama4(source: Header) -> Rewrite:
    renames = {
        r"^v\.vision_adapter\.mlp\.fc": "mm.model.mlp.",
        r"^mm\.linear_1": "mm.model.fc",
        r"^v\.(class|patch)_embedding": r"v.\1_embd",
        r"^v\.positional_embedding_vlm": "v.position_embd.weight",
        r"^v\.layernorm_(pre|post)": r"v.\1_ln",
        r"\.attn_output": ".attn_out",
        r"\.attn_norm": ".ln1",
        r"\.ffn_norm": ".ln2",
        r"\.mlp\.fc1": ".ffn_up",
        r"\.mlp\.fc2": ".ffn_down",
    }
    defaults = {
        **_HALF,
        "attention.layer_norm_epsilon": source.of_architecture("vision.layer_norm_epsilon") or 1e-5,
        "projector.scale_factor": round(1 / (source.of_architecture("vision.pixel_shuffle_ratio") or 0.5)),
    }
    return _finished(_projector(source, "llama4", "gelu", renames, defaults))


def llava(source: Header) -> Rewrite:
    """A projector in a file of its own, from the time when there was only one type."""
    tensors = {tensor.name: whole(tensor) for tensor in source.tensors}
    return Rewrite(source, "clip", {**source.fields, "clip.projector_type": "mlp"}, tensors)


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
    rewrite = Rewrite.of_encoders(source)
    rewrite.rename(renames)
    rewrite.set({"projector_type": kind, "has_vision_encoder": True, f"use_{activation}": True})
    _copy_keys(rewrite, "vision")
    derived: dict[str, Value] = {
        "projection_dim": source.of_architecture("embedding_length"),
        "feed_forward_length": rewrite.tensors["v.blk.0.ffn_up.weight"].shape[1],
        "attention.layer_norm_epsilon": 1e-6,
    }
    rewrite.default({f"vision.{key}": value for key, value in (derived | defaults).items()})
    return rewrite


def _copy_keys(rewrite: Rewrite, encoder: str) -> None:
    source = rewrite.source
    prefix = f"{source.architecture}."
    for key, stored in source.fields.items():
        if key.startswith(f"{prefix}{encoder}.") and source.metadata[key]:  # the converter writes 0 for what it lacks
            rewrite.keys[f"clip.{key.removeprefix(prefix)}"] = stored


def _unpack_clamps(rewrite: Rewrite) -> None:
    """Early Gemma 4 files have the limits of every linear layer in one tensor."""
    (packed,) = rewrite.tensors.pop("v.clamp_data").sources
    column = packed._replace(shape=(1, *packed.shape))
    limits = itertools.product(
        range(rewrite.source.of_architecture("vision.block_count")),
        ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down"),
        ("input_min", "input_max", "output_min", "output_max"),
    )
    for index, (block, layer, limit) in enumerate(limits):
        rewrite.tensors.setdefault(f"v.blk.{block}.{layer}.{limit}", row(column, index))


def _finished(rewrite: Rewrite) -> Rewrite:
    """Some backends can only convolve and add these in F32."""
    for name in (_PATCHES, f"{_PATCHES}.1", "v.position_embd.weight"):
        if name in rewrite.tensors and not rewrite.tensors[name].rework:
            rewrite.tensors[name] = widened(rewrite.tensors[name])
    return rewrite
