"""LoRA adapters as PEFT saves them."""

import math
import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from pannier.errors import InvalidRequestError
from pannier.store.header import Header
from pannier.store.importers.checkpoint import Checkpoint, parse
from pannier.store.importers.decoders import interleaved
from pannier.store.importers.writing import LazyGguf

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma2", "gemma3")
_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class _Config(Struct):
    r: Annotated[int, Meta(gt=0)]
    lora_alpha: Annotated[float, Meta(gt=0, le=1e9)]
    use_rslora: bool = False
    alpha_pattern: dict[str, Any] | None = None


def lora(checkpoint: Checkpoint, base: Header) -> LazyGguf:
    """The shapes come from the model that the adapter is for, so an adapter for another one is refused."""
    config = parse(checkpoint.config, _Config, "adapter_config.json")
    if base.architecture not in _ARCHITECTURES or config.alpha_pattern:
        raise InvalidRequestError(
            f"safetensors adapters can be imported for {', '.join(_ARCHITECTURES)}, with one alpha for all layers; "
            "make a GGUF of this one with llama.cpp's convert_lora_to_gguf.py"
        )
    # llama.cpp scales by alpha / r; a rank-stabilised adapter was trained with alpha / sqrt(r).
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1.0)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    output = LazyGguf(base.architecture, "F16", metadata)
    for tensor in base.tensors:
        match = re.fullmatch(rf"blk\.(\d+)\.({'|'.join(_MODULES)})\.weight", tensor.name)
        module = f"layers.{match[1]}.{_MODULES[match[2]]}" if match else None
        if not match or (prefix := checkpoint.prefix_of(f"{module}.lora_A.weight")) is None:
            continue
        down = checkpoint.take(f"{prefix}{module}.lora_A.weight", config.r, tensor.shape[0])
        up = checkpoint.take(f"{prefix}{module}.lora_B.weight", tensor.shape[-1], config.r)
        if base.architecture == "llama" and match[2] in ("attn_q", "attn_k"):
            up = interleaved(up, _head_width(base))
        output.tensors |= {f"{tensor.name}.lora_a": down, f"{tensor.name}.lora_b": up}
    checkpoint.check_all_taken()
    return output


def _head_width(base: Header) -> int:
    stated = base.of_architecture("attention.key_length")
    return int(stated or base.of_architecture("embedding_length") // base.of_architecture("attention.head_count"))
