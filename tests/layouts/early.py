"""Layouts of the library that Ollama's converter no longer writes, made from what it writes now.

Each function changes a file's keys and tensors, and returns its architecture.
"""

import numpy as np

from tests.layouts import checkpoints


def embeddinggemma(keys, tensors):
    tensors |= checkpoints.dense_layers()
    tensors["norm.weight"] = tensors.pop("output_norm.weight")
    keys |= {"gemma3.pooling_type": 1, "gemma3.attention.causal": False}
    keys |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": False}
    return "gemma3"


def gemma3n(keys, tensors):
    """As converted from a folder without tokenizer.model."""
    types = [1] * 256 + keys["tokenizer.ggml.token_type"][256:]
    keys |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["ÿ ÿ"], "tokenizer.ggml.token_type": types}
    return "gemma3n"


def gemma4(keys, tensors):
    layers = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
    limits = ("input_min", "input_max", "output_min", "output_max")
    names = [f"v.blk.{block}.{layer}.{limit}" for block in range(2) for layer in layers for limit in limits]
    tensors["v.clamp_data"] = np.concatenate([*map(tensors.pop, names), np.zeros(4, np.float32)])
    return "gemma4"


def gemma4_moe(keys, tensors):
    for name in [name for name in tensors if "gate_up" in name]:
        gate, up = np.split(tensors.pop(name), 2, axis=1)
        tensors |= {name.replace("gate_up", "gate"): gate.copy(), name.replace("gate_up", "up"): up.copy()}
    _replace(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    _replace(tensors, "layer_output_scale.weight", "layer_scalar")
    _replace(tensors, "post_attention_norm", "attn_post_norm")
    _replace(tensors, "ffn_norm", "ffn_pre_norm")
    _replace(tensors, "pre_ffw_norm", "ffn_pre_norm")
    _replace(tensors, "post_ffw_norm", "ffn_post_norm")
    _replace(tensors, "v.std_", "model.vision_tower.std_")
    return "gemma4"


def qwen3next(keys, tensors):
    _replace(keys, "qwen35moe.", "qwen3next.")
    return "qwen3next"


def lfm2(keys, tensors):
    _replace(tensors, "token_embd_norm", "output_norm")
    architecture = "lfm2moe" if "lfm2moe.block_count" in keys else "lfm2"
    keys |= {f"{architecture}.feed_forward_length": 288, "tokenizer.ggml.pre": "default"}
    return architecture


def _replace(entries, old, new):
    for name in [name for name in entries if old in name]:
        entries[name.replace(old, new)] = entries.pop(name)


CHANGES = {
    "embeddinggemma": embeddinggemma,
    "gemma3n": gemma3n,
    "gemma4": gemma4,
    "gemma4-moe": gemma4_moe,
    "qwen3next": qwen3next,
    "lfm2": lfm2,
    "lfm2moe": lfm2,
}
