"""Which files are in a layout of Ollama's own, and what becomes of each. Decided from the header alone."""

import logging
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from pannier.errors import InvalidRequestError
from pannier.store.ggml import ValueType
from pannier.store.header import Header
from pannier.store.layouts import text, tokens, vision
from pannier.store.layouts.rewrite import ENCODER_PREFIXES, Rewrite

log = logging.getLogger(__name__)

REVISION = 2  # raise it when a rule's output changes, so that older copies are made again

Sign = Callable[[Header], bool]
Makers = Mapping[str, Callable[[Header], Rewrite]]  # by part: "weights" or "projector"


@dataclass(frozen=True, slots=True)
class Rule:
    applies: Sign
    text: Callable[[Header], Rewrite]
    vision: Callable[[Header], Rewrite] | None = None


def has_encoder(header: Header) -> bool:
    return any(tensor.name.startswith(ENCODER_PREFIXES) for tensor in header.tensors)


def _always(header: Header) -> bool:
    return True


def _tensor(*endings: str) -> Sign:
    return lambda header: any(f".{tensor.name}".endswith(endings) for tensor in header.tensors)


def _key(*keys: str) -> Sign:
    return lambda header: any(key in header.metadata or header.of_architecture(key) is not None for key in keys)


def _no_key(key: str) -> Sign:
    return lambda header: not _key(key)(header)


def _has(key: str, value: str) -> Sign:
    return lambda header: header.metadata.get(key) == value


def _any(*signs: Sign) -> Sign:
    return lambda header: any(sign(header) for sign in signs)


def _uneven_embeddings(header: Header) -> bool:
    return len({tensor.shape[-1:] for tensor in header.tensors if tensor.name.endswith("token_embd.weight")}) > 1


def _spelled_out_charsmap(header: Header) -> bool:
    stored = header.fields.get(tokens.CHARSMAP)
    return stored is not None and stored.item_type is ValueType.STRING


_GEMMA3 = _any(
    has_encoder,
    _key("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    _key("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
    _no_key("attention.layer_norm_rms_epsilon"),
)
_MISTRAL3 = _key("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta")
_LFM2 = Rule(_tensor(".output_norm.weight"), text.lfm2)
_QWEN35 = Rule(_any(has_encoder, _tensor(".ssm_dt", ".mtp.fc.weight")), text.qwen35, vision.qwen3vl)
_QWEN3VL = Rule(_any(has_encoder, _no_key("rope.dimension_sections")), text.qwen3vl, vision.qwen3vl)

# By architecture. The first rule that applies is taken.
RULES = {
    "bert": [Rule(_spelled_out_charsmap, tokens.decode_charsmap)],
    "gemma3": [Rule(_tensor(".dense.0.weight"), text.embeddinggemma), Rule(_GEMMA3, text.gemma3, vision.gemma3)],
    "gemma3n": [Rule(_any(_uneven_embeddings, _key("rope.freq_base_local")), text.gemma3n)],
    "gemma4": [Rule(_any(has_encoder, _has(tokens.MODEL, "llama")), text.gemma4, vision.gemma4)],
    "glm4moelite": [Rule(_always, text.glm4moelite)],
    "gptoss": [Rule(_always, text.gptoss)],
    "lfm2": [_LFM2],
    "lfm2moe": [_LFM2],
    "llama4": [Rule(has_encoder, text.llama4, vision.llama4)],
    "mistral3": [Rule(_any(has_encoder, _MISTRAL3), text.mistral3, vision.mistral3)],
    "olmo3": [Rule(_always, text.olmo3)],
    "qwen25vl": [Rule(_always, text.qwen25vl, vision.qwen25vl)],
    "qwen35": [_QWEN35],
    "qwen35moe": [Rule(_tensor(".ssm_ba.weight"), text.qwen3next), _QWEN35],
    "qwen3next": [Rule(_tensor(".ssm_dt"), text.qwen3next)],
    "qwen3vl": [_QWEN3VL],
    "qwen3vlmoe": [_QWEN3VL],
}

# Layouts without a rule: how to tell them, and a Hugging Face repository with an ordinary GGUF of the family.
UNADAPTED: dict[str, tuple[Sign, str]] = {
    "gptoss": (_tensor(".ffn_gate_up_exps.weight"), "ggml-org/gpt-oss-20b-GGUF"),
    "glmocr": (_always, "ggml-org/GLM-OCR-GGUF"),
    "deepseekocr": (_always, "ggml-org/DeepSeek-OCR-GGUF"),
    "nemotron_h_moe": (_tensor(".ffn_latent_in.weight"), "ggml-org/Nemotron-3-Super-120B-GGUF"),
    "nemotron_h_omni": (_always, "ggml-org/Nemotron-3-Nano-4B-GGUF"),
    "laguna": (_tensor(".attn_g.weight"), ""),
    "mllama": (_always, "ggml-org/gemma-3-12b-it-GGUF"),  # llama.cpp has no Llama 3.2 Vision; this one reads images
}


def weights_makers(header: Header, name: str, *, has_projector: bool) -> Makers:
    """What makes each file that llama.cpp needs in place of a model's: none if it reads that. Raises if none can."""
    rule = next((rule for rule in RULES.get(header.architecture, ()) if rule.applies(header)), None)
    sign, repository = UNADAPTED.get(header.architecture, (None, ""))
    if (sign and sign(header)) or (has_encoder(header) and not (rule and rule.vision)):
        raise refusal(name, header.architecture, repository)
    if rule and rule.vision and has_encoder(header) and not has_projector:
        return {"weights": rule.text, "projector": rule.vision}
    return {"weights": rule.text} if rule else {}


def projector_makers(header: Header, name: str) -> Makers:
    """The same for a projector that has a file of its own."""
    if any(key.endswith("projector_type") for key in header.metadata):
        return {}
    if header.metadata.get("clip.has_vision_encoder") and _tensor(".mm.0.weight")(header):
        return {"projector": vision.llava}
    raise refusal(name, "projector", "ggml-org/gemma-3-4b-it-GGUF")


@contextmanager
def expected(header: Header, name: str) -> Iterator[None]:
    """Refuse a file that lacks a key or a tensor which its rule needs."""
    try:
        yield
    except (LookupError, TypeError, ValueError, ZeroDivisionError, struct.error) as error:
        log.warning("The layout of %s is not as its rule expects: %r.", name, error)
        raise refusal(name, header.architecture) from error


def refusal(name: str, layout: str, repository: str = "") -> InvalidRequestError:
    return InvalidRequestError(
        f"model '{name}' has a GGUF layout ({layout[:40]}) that only Ollama reads; get an ordinary GGUF from "
        f"Hugging Face instead, as in `pannier pull hf.co/{repository or 'USER/REPOSITORY'}`"
    )
