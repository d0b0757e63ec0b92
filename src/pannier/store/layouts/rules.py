"""Which files are in a layout of Ollama's own, and what becomes of each. Decided from the header alone."""

from collections.abc import Callable
from dataclasses import dataclass

from pannier.errors import InvalidRequestError
from pannier.store.ggml import ValueType
from pannier.store.header import Header
from pannier.store.layouts import text, vision
from pannier.store.layouts.rewrite import VISION_PREFIXES, Rewrite

REVISION = 1  # raise it when a rule's output changes, so that older copies are made again

Sign = Callable[[Header], bool]


@dataclass(frozen=True, slots=True)
class Rule:
    applies: Sign
    text: Callable[[Header], Rewrite]
    vision: Callable[[Header], Rewrite] | None = None


def has_vision(header: Header) -> bool:
    return any(tensor.name.startswith(VISION_PREFIXES) for tensor in header.tensors)


def _always(header: Header) -> bool:
    return True


def _tensor(*endings: str) -> Sign:
    return lambda header: any(f".{tensor.name}".endswith(endings) for tensor in header.tensors)


def _key(*keys: str) -> Sign:
    return lambda header: any(key in header.metadata or header.of_architecture(key) is not None for key in keys)


def _no_key(key: str) -> Sign:
    return lambda header: not _key(key)(header)


def _any(*signs: Sign) -> Sign:
    return lambda header: any(sign(header) for sign in signs)


def _uneven_embeddings(header: Header) -> bool:
    return len({tensor.shape[-1:] for tensor in header.tensors if tensor.name.endswith("token_embd.weight")}) > 1


def _spelled_out_charsmap(header: Header) -> bool:
    stored = header.fields.get("tokenizer.ggml.precompiled_charsmap")
    return stored is not None and stored.item_type is ValueType.STRING


_GEMMA3 = _any(
    _key("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    _key("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
    _no_key("attention.layer_norm_rms_epsilon"),
)
_QWEN35 = Rule(_tensor(".ssm_dt", ".mtp.fc.weight"), text.qwen35, vision.qwen3vl)
_QWEN3VL = Rule(_no_key("rope.dimension_sections"), text.qwen3vl, vision.qwen3vl)

# By architecture. A vision encoder inside the file is a sign of Ollama's layout for every one of them.
RULES = {
    "gemma3": Rule(_GEMMA3, text.gemma3, vision.gemma3),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gptoss": Rule(_always, text.gptoss),
    "mistral3": Rule(
        _key("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
        text.mistral3,
        vision.mistral3,
    ),
    "qwen25vl": Rule(_always, text.qwen25vl, vision.qwen25vl),
    "qwen3vl": _QWEN3VL,
    "qwen3vlmoe": _QWEN3VL,
}

# Layouts without a rule: how to tell them, and a Hugging Face repository with an ordinary GGUF of the family.
UNADAPTED: dict[str, tuple[Sign, str]] = {
    "gemma3": (_tensor(".dense.0.weight"), "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF"),
    "gemma3n": (_uneven_embeddings, "ggml-org/gemma-3n-E4B-it-GGUF"),
    "gemma4": (lambda header: header.metadata.get("tokenizer.ggml.model") == "llama", "ggml-org/gemma-4-E4B-it-GGUF"),
    "gptoss": (_tensor(".ffn_gate_up_exps.weight"), "ggml-org/gpt-oss-20b-GGUF"),
    "qwen3next": (_tensor(".ssm_dt"), "Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF"),
    "llama4": (has_vision, "ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF"),
    "glm4moelite": (_always, "ggml-org/GLM-4.7-Flash-GGUF"),
    "glmocr": (_always, "ggml-org/GLM-OCR-GGUF"),
    "deepseekocr": (_always, "ggml-org/DeepSeek-OCR-GGUF"),
    "nemotron_h_moe": (_tensor(".ffn_latent_in.weight"), "ggml-org/Nemotron-3-Super-120B-GGUF"),
    "nemotron_h_omni": (_always, "ggml-org/Nemotron-3-Nano-4B-GGUF"),
    "lfm2": (_tensor(".output_norm.weight"), "LiquidAI/LFM2.5-2.6B-GGUF"),
    "olmo3": (_always, "unsloth/Olmo-3-7B-Instruct-GGUF"),
    "laguna": (_tensor(".attn_g.weight"), ""),
    "bert": (_spelled_out_charsmap, ""),
    "mllama": (_always, "ggml-org/gemma-3-12b-it-GGUF"),  # llama.cpp has no Llama 3.2 Vision; this one reads images
}


def rule_for(header: Header, name: str) -> Rule | None:
    """The rule that adapts a model's file, or None if llama.cpp reads it as it is. Raises if neither is so."""
    rule, inner_encoder = RULES.get(header.architecture), has_vision(header)
    sign, repository = UNADAPTED.get(header.architecture, (None, ""))
    if (sign and sign(header)) or (inner_encoder and not (rule and rule.vision)):
        raise refusal(name, header.architecture, repository)
    return rule if rule and (inner_encoder or rule.applies(header)) else None


def check_projector(header: Header, name: str) -> None:
    if not any(key.endswith("projector_type") for key in header.metadata):
        raise refusal(name, "projector", "ggml-org/gemma-3-4b-it-GGUF")


def refusal(name: str, layout: str, repository: str = "") -> InvalidRequestError:
    return InvalidRequestError(
        f"model '{name}' has a GGUF layout ({layout[:40]}) that only Ollama reads; get an ordinary GGUF from "
        f"Hugging Face instead, as in `pannier pull hf.co/{repository or 'USER/REPOSITORY'}`"
    )
