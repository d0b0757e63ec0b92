"""Projectors: a SigLIP image encoder, and each family's bridge from it to the language model."""

import math
from typing import Any

from msgspec import Struct

from pannier.store.importers import configs
from pannier.store.importers.checkpoint import Checkpoint, parse
from pannier.store.importers.configs import Count
from pannier.store.importers.decoders import gemma_norm
from pannier.store.importers.writing import LazyGguf


class _Text(Struct):
    hidden_size: Count


class _Config(Struct):
    text_config: _Text
    vision_config: configs.Siglip
    scale_factor: Count = 2
    mm_tokens_per_image: Count = 256


class _Preprocessor(Struct):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)


def smolvlm(checkpoint: Checkpoint) -> LazyGguf:
    """Leaves out the preprocessor's longest edge, with which even an icon would be enlarged into 17 tiles."""
    config = parse(checkpoint.config, _Config, "config.json")
    output = _siglip(checkpoint, config, "idefics3", config.scale_factor)
    shape = config.text_config.hidden_size, config.vision_config.hidden_size * config.scale_factor**2
    output.tensors |= checkpoint.take_layer("model.connector.modality_projection.proj", "mm.model.fc", *shape)
    return output


def gemma3(checkpoint: Checkpoint) -> LazyGguf:
    config = parse(checkpoint.config, _Config, "config.json")
    encoder = config.vision_config
    merged = encoder.image_size // encoder.patch_size // math.isqrt(config.mm_tokens_per_image)
    output = _siglip(checkpoint, config, "gemma3", merged)
    prefix = checkpoint.prefix_of("mm_soft_emb_norm.weight") or ""
    norm = checkpoint.take(f"{prefix}mm_soft_emb_norm.weight", encoder.hidden_size)
    output.tensors["mm.soft_emb_norm.weight"] = gemma_norm(norm)
    shape = encoder.hidden_size, config.text_config.hidden_size
    output.tensors["mm.input_projection.weight"] = checkpoint.take(f"{prefix}mm_input_projection_weight", *shape)
    return output


def _preprocessor(checkpoint: Checkpoint) -> _Preprocessor:
    if nested := checkpoint.read_optional("processor_config.json", dict[str, Any]).get("image_processor"):
        return parse(nested, _Preprocessor, "processor_config.json")
    return checkpoint.read("preprocessor_config.json", _Preprocessor)


def _siglip(checkpoint: Checkpoint, config: _Config, projector_type: str, merged_patches: int) -> LazyGguf:
    encoder, preprocessor = config.vision_config, _preprocessor(checkpoint)
    width, inner, patch = encoder.hidden_size, encoder.intermediate_size, encoder.patch_size
    output = LazyGguf("clip", "F16", {"general.type": "mmproj"})
    output.describe(
        {
            "projector_type": projector_type,
            "has_vision_encoder": True,
            "use_gelu": True,
            "vision.projection_dim": config.text_config.hidden_size,
            "vision.projector.scale_factor": merged_patches,
            "vision.image_size": encoder.image_size,
            "vision.patch_size": patch,
            "vision.embedding_length": width,
            "vision.feed_forward_length": inner,
            "vision.block_count": encoder.num_hidden_layers,
            "vision.attention.head_count": encoder.num_attention_heads,
            "vision.attention.layer_norm_epsilon": encoder.layer_norm_eps,
            "vision.image_mean": list(preprocessor.image_mean),
            "vision.image_std": list(preprocessor.image_std),
        }
    )
    prefix = checkpoint.prefix_of("embeddings.patch_embedding.weight") or ""
    for source, target, *shape in (
        ("embeddings.patch_embedding", "v.patch_embd", width, 3, patch, patch),
        ("embeddings.position_embedding", "v.position_embd", (encoder.image_size // patch) ** 2, width),
        ("post_layernorm", "v.post_ln", width),
    ):
        output.tensors |= checkpoint.take_layer(prefix + source, target, *shape)
    for layer in range(encoder.num_hidden_layers):
        for source, target, *shape in (
            ("layer_norm1", "ln1", width),
            ("self_attn.q_proj", "attn_q", width, width),
            ("self_attn.k_proj", "attn_k", width, width),
            ("self_attn.v_proj", "attn_v", width, width),
            ("self_attn.out_proj", "attn_out", width, width),
            ("layer_norm2", "ln2", width),
            ("mlp.fc1", "ffn_up", inner, width),
            ("mlp.fc2", "ffn_down", width, inner),
        ):
            name = f"{prefix}encoder.layers.{layer}.{source}"
            output.tensors |= checkpoint.take_layer(name, f"v.blk.{layer}.{target}", *shape)
    checkpoint.discard(f"{prefix}head.")
    return output
