"""Tiny random checkpoints, laid out like the published ones that Ollama's library was converted from.

`record.py` notes each one's tensor shapes and its logits under transformers; the weights come from their names.
"""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from tests.support import tiny

RECORDED = Path(__file__).with_name("recorded")
VOCABULARY = 288
SPECIAL = (
    *("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"),
    *("<|vision_start|>", "<|vision_end|>", "[IMG_BREAK]", "[IMG_END]", "<image>"),
)
IDS = {token: 256 + n for n, token in enumerate(SPECIAL)}
PROMPT = [33 + (n * n * 7 + n) % 90 for n in range(100)]
BEFORE_IMAGE, AFTER_IMAGE = "ab", "cd"
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "bos_token_id": IDS["<bos>"],
    "eos_token_id": IDS["<eos>"],
}
_GEMMA = _TEXT | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "sliding_window": 16,
    "query_pre_attn_scalar": 64,
}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
}
_QWEN_IDS = {
    "image_token_id": IDS["<image>"],
    "video_token_id": VOCABULARY - 1,
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
_QWEN_VISION = {
    "depth": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_QWEN3_VISION = _QWEN_VISION | {"in_channels": 3, "patch_size": 16, "num_position_embeddings": 64}
_QWEN3 = _TEXT | {
    "num_hidden_layers": 3,  # more than the encoder has taps
    "head_dim": 128,
    "rope_theta": 5e6,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
}
_QWEN35 = _TEXT | {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Every expert is used, here and in gptoss: rounding can change a choice among them, and the logits then jump.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "norm_topk_prob": True}


def _named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type}


def _qwen3(architecture, model_type, text, deepstack):
    vision = _QWEN3_VISION | {"deepstack_visual_indexes": deepstack}
    return _named(architecture, model_type) | _QWEN_IDS | {"text_config": text, "vision_config": vision}


def _mistral(text):
    return _named("Mistral3ForConditionalGeneration", "mistral3") | {
        "text_config": _TEXT | {"sliding_window": None} | text,
        "vision_config": _VISION
        | {"model_type": "pixtral", "head_dim": 32, "image_size": 1540, "num_channels": 3}
        | {"hidden_act": "silu", "rope_theta": 1e4},
        "image_token_index": IDS["<image>"],
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }


_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
CONFIGS = {
    "gemma3": _named("Gemma3ForConditionalGeneration", "gemma3")
    | {
        "text_config": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _VISION | {"model_type": "siglip_vision_model", "image_size": 112, "vision_use_head": False},
        # Ollama looks for these two here, unless the model has as many layers as a published one.
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "mm_tokens_per_image": 4,
        "image_token_index": IDS["<image>"],
    },
    "gemma3-text": _GEMMA
    | _named("Gemma3ForCausalLM", "gemma3_text")
    | {"rope_theta": 5e5, "rope_local_base_freq": 2e3, "sliding_window_pattern": 6},
    "qwen35": _qwen3("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN35, []),
    "qwen35moe": _qwen3(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 96},
        [],
    ),
    "gptoss": _TEXT
    | _named("GptOssForCausalLM", "gpt_oss")
    | {
        "max_position_embeddings": 131072,
        "initial_context_length": 4096,
        "rope_theta": 1.5e5,
        "rope_scaling": _YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        "sliding_window": 16,
        "num_local_experts": 4,
        "experts_per_token": 4,
        "num_experts_per_tok": 4,
    },
    "mistral3": _mistral({"model_type": "mistral", "rope_theta": 1e9}),
    "ministral3": _mistral(
        {
            "model_type": "ministral3",
            "max_position_embeddings": 512,
            "rope_parameters": _YARN
            | {"factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e6, "beta_fast": 2.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        }
    ),
    "qwen25vl": _TEXT
    | _named("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl")
    | _QWEN_IDS
    | {
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
        "vision_config": _QWEN_VISION
        | {"in_chans": 3, "patch_size": 14, "window_size": 112, "fullatt_block_indexes": [1, 3]},
    },
    "qwen3vl": _qwen3("Qwen3VLForConditionalGeneration", "qwen3_vl", _QWEN3, [1, 2]),
    "qwen3vlmoe": _qwen3("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", _QWEN3 | _EXPERTS, [1, 2]),
}
# Rows and columns of each model's test picture, at a size that needs no scaling, and how it is normalised.
PICTURES = {
    "gemma3": (112, 112, HALF),
    "qwen25vl": (168, 224, CLIP),
    **dict.fromkeys(("mistral3", "ministral3"), (84, 112, CLIP)),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), (96, 128, HALF)),
}


def picture(name):
    rows, columns, _ = PICTURES[name]
    return np.random.default_rng(0).integers(0, 256, (rows, columns, 3), dtype=np.uint8)


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def weights(name, shape):
    """A tensor's values: bytes for the MXFP4 parts, otherwise floats that bfloat16 holds exactly."""
    seed = zlib.crc32(name.encode())
    if name.endswith(("_blocks", "_scales")):
        low, high = (0, 256) if name.endswith("_blocks") else (121, 124)
        return (low + (high - low) * np.random.default_rng(seed).random(shape)).astype(np.uint8)
    if len(shape) == 1 or name.endswith("bias"):
        centre = 1 if name.endswith("weight") else -3 if name.endswith("A_log") else 0
        values = centre + tiny.Draw(seed).values(*shape, deviation=0.2)
    else:
        fan_in = shape[-1] if "experts" in name else math.prod(shape[1:])
        gain = 6 if "embed_tokens" in name or "pos_embed" in name or "position_embedding" in name else 1.3
        values = tiny.Draw(seed).values(*shape, deviation=gain / fan_in**0.5)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def write(name, folder, shapes):
    """Write the checkpoint as a folder that Ollama can convert."""
    folder.mkdir(parents=True)
    files = {"config.json": CONFIGS[name], "tokenizer.json": _tokenizer_json()}
    if name in PICTURES:
        files["preprocessor_config.json"] = PICTURES[name][2] | {
            "size": {"shortest_edge": 4096, "longest_edge": 1 << 24}
        }
    if name.startswith("gemma3"):
        (folder / "tokenizer.model").write_bytes(_sentencepiece())
        files["added_tokens.json"] = {"<beyond the embeddings>": VOCABULARY}  # as in Gemma 3 1B
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    _write_safetensors(folder / "model.safetensors", {key: weights(key, shape) for key, shape in shapes.items()})


def _write_safetensors(path, tensors):
    """The safetensors package cannot write bfloat16 from numpy."""
    header, data = {}, bytearray()
    for name, values in tensors.items():
        kind, stored = ("U8", values) if values.dtype == np.uint8 else ("BF16", values.view(np.uint16)[..., 1::2])
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def _tokenizer_json():
    added = [{"id": n, "content": token, "special": True} for token, n in IDS.items()]
    vocabulary = {letter: n for n, letter in enumerate(tiny.spell(range(256)))}
    return {"added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": ["ÿ ÿ"]}}


def _sentencepiece():
    """A SentencePiece protobuf with the same ids. Like Gemma's, it has its special tokens as user-defined pieces."""
    byte, user_defined = 6, 4
    pieces = [(f"<0x{n:02X}>", byte) for n in range(256)] + [(token, user_defined) for token in SPECIAL]
    pieces += [(f"<unused{n}>", user_defined) for n in range(len(pieces), VOCABULARY)]
    messages = [bytes([10, len(text)]) + text.encode() + bytes([24, kind]) for text, kind in pieces]
    return b"".join(bytes([10, len(message)]) + message for message in messages)
