"""Language models of the Llama kind. Each family is the common decoder and its few differences."""

import math
from typing import Any

import numpy as np

from pannier.errors import InvalidRequestError
from pannier.store.importers import configs, pooling, vocabulary
from pannier.store.importers.checkpoint import Checkpoint, Floats, Tensor, parse
from pannier.store.importers.writing import LazyGguf

# The norms of a layer: their names in the checkpoint, and in GGUF.
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def llama(checkpoint: Checkpoint) -> LazyGguf:
    return _llama(checkpoint, _config(checkpoint))


def mistral(checkpoint: Checkpoint) -> LazyGguf:
    config = _config(checkpoint)
    return _within_window(_llama(checkpoint, config), config.sliding_window)


def qwen2(checkpoint: Checkpoint) -> LazyGguf:
    return _qwen("qwen2", checkpoint, _NORMS)


def qwen3(checkpoint: Checkpoint) -> LazyGguf:
    return _qwen("qwen3", checkpoint, _NORMS | _HEAD_NORMS)


def gemma3(checkpoint: Checkpoint) -> LazyGguf:
    config = parse(checkpoint.text_config, configs.Gemma3, "config.json")
    if config.use_bidirectional_attention:
        raise InvalidRequestError("Gemma 3 with bidirectional attention cannot be imported; use a GGUF of this model")
    output = _decoder("gemma3", checkpoint, config, _GEMMA_NORMS | _HEAD_NORMS)
    local = (config.rope_parameters or {}).get("sliding_attention") or {"rope_theta": config.rope_local_base_freq}
    output.describe(
        {
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": _window_pattern(config),
            "rope.freq_base_swa": parse(local, configs.Rope, "config.json").rope_theta,
            "final_logit_softcapping": config.final_logit_softcapping or 0.0,
        }
    )
    # llama.cpp derives the attention scale from the model's size; the queries' norm makes up any difference.
    assumed = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == 62 else config.head_width
    query_scale = math.sqrt(assumed / config.query_pre_attn_scalar)
    for name, tensor in output.tensors.items():
        if name.endswith("norm.weight"):
            output.tensors[name] = gemma_norm(tensor, query_scale if "attn_q_norm" in name else 1.0)
    return output


def gemma_norm(tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Gemma stores a norm's weights less one."""
    return tensor.map(lambda rows: (rows + 1) * np.float32(scale))


def interleaved(tensor: Tensor, head_width: int) -> Tensor:
    """transformers rotates a head's first half against its second; llama.cpp's llama rotates neighbours."""

    def reorder(rows: Floats) -> Floats:
        return rows.reshape(-1, 2, head_width // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return tensor.map(reorder, row_group=head_width)


def _config(checkpoint: Checkpoint) -> configs.Decoder:
    config = parse(checkpoint.text_config, configs.Decoder, "config.json")
    if config.hidden_act != "silu":
        raise InvalidRequestError(f"the activation {config.hidden_act!r} cannot be imported for this architecture")
    return config


def _llama(checkpoint: Checkpoint, config: configs.Decoder) -> LazyGguf:
    output = _decoder("llama", checkpoint, config, _NORMS)
    for name, tensor in output.tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            output.tensors[name] = interleaved(tensor, config.head_width)
    output.describe({"rope.dimension_count": config.head_width})
    return output


def _qwen(architecture: str, checkpoint: Checkpoint, norms: dict[str, str]) -> LazyGguf:
    config = _config(checkpoint)
    output = _decoder(architecture, checkpoint, config, norms)
    return _within_window(output, config.sliding_window if config.use_sliding_window else None)


def _within_window(output: LazyGguf, window: int | None) -> LazyGguf:
    """llama.cpp runs these families with full attention, which is the same model only inside the window."""
    trained = output.metadata[f"{output.architecture}.context_length"]
    output.describe({"context_length": min(trained, window or trained)})
    return output


def _window_pattern(config: configs.Gemma3) -> int | list[bool]:
    """Every how many layers one attends to everything or, if that is irregular, which layers slide."""
    if config.layer_types is None:
        return config.sliding_window_pattern
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    period = [*slides, False].index(False) + 1
    return period if slides == [(layer + 1) % period != 0 for layer in range(len(slides))] else slides


def _decoder(architecture: str, checkpoint: Checkpoint, config: configs.Decoder, norms: dict[str, str]) -> LazyGguf:
    pooled, positions = pooling.pooling(checkpoint), config.max_position_embeddings
    output = LazyGguf(architecture, "F16" if pooled else "Q8_0")
    output.describe(
        {
            "vocab_size": config.vocab_size,
            "context_length": pooling.trained_tokens(checkpoint, positions) if pooled else positions,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.cache_heads,
            "attention.key_length": config.head_width,
            "attention.value_length": config.head_width,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }
    )
    _add_rope(output, config)
    prefix = checkpoint.prefix_of("embed_tokens.weight") or ""
    table = config.vocab_size, config.hidden_size
    output.tensors |= checkpoint.take_layer(f"{prefix}embed_tokens", "token_embd", *table)
    for layer in range(config.num_hidden_layers):
        for source, (target, shape) in _layer(config, norms).items():
            output.tensors |= checkpoint.take_layer(f"{prefix}layers.{layer}.{source}", f"blk.{layer}.{target}", *shape)
    output.tensors |= checkpoint.take_layer(f"{prefix}norm", "output_norm", config.hidden_size)
    head = checkpoint.prefix_of("lm_head.weight")
    if pooled:
        output.describe({"pooling_type": int(pooled)})
    elif head is not None or not config.tie_word_embeddings:
        output.tensors |= checkpoint.take_layer(f"{head or ''}lm_head", "output", *table)
    checkpoint.discard("lm_head.", "rotary_emb.")
    output.metadata |= vocabulary.describe(checkpoint, config.vocab_size, generates=not pooled)
    return output


def _layer(config: configs.Decoder, norms: dict[str, str]) -> dict[str, tuple[str, tuple[int, ...]]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_width, config.cache_heads * config.head_width
    return {
        **{name: (norms[name], (config.head_width if name in _HEAD_NORMS else width,)) for name in norms},
        "self_attn.q_proj": ("attn_q", (queries, width)),
        "self_attn.k_proj": ("attn_k", (keys, width)),
        "self_attn.v_proj": ("attn_v", (keys, width)),
        "self_attn.o_proj": ("attn_output", (width, queries)),
        "mlp.gate_proj": ("ffn_gate", (inner, width)),
        "mlp.up_proj": ("ffn_up", (inner, width)),
        "mlp.down_proj": ("ffn_down", (width, inner)),
    }


def _add_rope(output: LazyGguf, config: configs.Decoder) -> None:
    given = config.rope_parameters or config.rope_scaling or {}
    defaults = {"rope_theta": config.rope_theta, "rope_type": given.get("type", "default")}
    given = parse(given.get("full_attention", given), dict[str, Any], "config.json")
    rope = parse(defaults | given, configs.Rope, "config.json")
    original = rope.original_max_position_embeddings or config.max_position_embeddings
    output.describe({"rope.freq_base": rope.rope_theta})
    if rope.rope_type in ("linear", "yarn"):
        output.describe({"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor})
    if rope.rope_type == "yarn":
        stretched = min(max(config.max_position_embeddings, int(original * rope.factor)), 2**31 - 1)
        output.describe({"rope.scaling.original_context_length": original, "context_length": stretched})
    if rope.rope_type == "llama3":
        if output.architecture != "llama":
            raise InvalidRequestError(f"llama3 rope scaling cannot be imported for {output.architecture}")
        output.tensors["rope_freqs.weight"] = _llama3_divisors(rope, config.head_width, original)


def _llama3_divisors(rope: configs.Rope, head_width: int, original_tokens: int) -> Tensor:
    """Frequencies that turn often within the original context stay, slow ones are divided, the rest are blended."""

    def rows(start: int, stop: int) -> Floats:
        turns = original_tokens * rope.rope_theta ** (-2 * np.arange(start, stop) / head_width) / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
        return np.asarray(1 / kept, np.float32)

    return Tensor((head_width // 2,), rows)
