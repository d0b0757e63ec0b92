"""Tiny seeded checkpoints as transformers saves them, and tiny tokenizers of each kind. Neither needs torch."""

import json
import zlib
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np

from tests.support.tiny import spell

AWKWARD = [
    "Hello, world! It's 3:45pm; they'LL pay $1234567.89 or 1,000 x 0042.",
    "  two spaces before,   three inside and two after  ",
    "tabs\t\tand\r\nWindows lines\n\n\n    indented\n \n",
    "camelCaseName HTTPServer2Go snake_case a/b//c/\n/d",
    "Crème brûlée, naïve Ångström; Привет, мир; 東京タワーは333m; مرحبا ١٢٣",
    "emoji 🦙🦙 👩‍👩‍👧 and a no-break\u00a0space, x² ½",
    "<s>special</s> tokens <s> with spaces<think>",
    "decomposed: e\u0301 A\u030a; 한국어",
    " ",
    "",
]
VOCABULARY, WIDTH, INNER, LAYERS, HEADS, CACHE_HEADS, HEAD = 1024, 64, 96, 2, 4, 2, 16
TOKENS = [(37 * n * n + 11 * n + 5) % VOCABULARY for n in range(48)]
IMAGE_SIZE = 32

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def _split(regex):
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _BYTES]}


# name: normalizer, pre-tokenizer and the model's flags, as in the published files.
TOKENIZERS = {
    "gpt2": (None, _BYTES | {"use_regex": True}, {}),
    "llama3": (
        None,
        _split(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        {"ignore_merges": True},
    ),
    "qwen": (
        {"type": "NFC"},
        _split(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        {},
    ),
    "tekken": (
        None,
        _split(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
            r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        {"ignore_merges": True},
    ),
    "llama2": (
        {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK]},
        None,
        {"byte_fallback": True},
    ),
    "mistral": (
        None,
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        {"byte_fallback": True},
    ),
    "gemma": (
        _MARK,
        {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
        {"byte_fallback": True},
    ),
}

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": CACHE_HEADS,
    "head_dim": HEAD,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
_GEMMA = _TEXT | {"model_type": "gemma3_text", "sliding_window": 8, "query_pre_attn_scalar": 64}
_SIGLIP = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": IMAGE_SIZE, "patch_size": 4}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _config(architecture, model_type, **fields):
    return fields | {"architectures": [architecture], "model_type": model_type}


CONFIGS = {
    "llama": _config("LlamaForCausalLM", "llama", **_TEXT, attention_bias=True),
    "llama3": _config(
        "LlamaForCausalLM",
        "llama",
        **_TEXT,
        rope_theta=500,
        rope_scaling=_LLAMA3_ROPE | {"original_max_position_embeddings": 64},
        tie_word_embeddings=True,
    ),
    "mistral": _config("MistralForCausalLM", "mistral", **_TEXT | {"head_dim": 32}, sliding_window=64),
    "qwen2": _config(
        "Qwen2ForCausalLM",
        "qwen2",
        **_TEXT,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    ),
    "qwen3": _config(
        "Qwen3ForCausalLM",
        "qwen3",
        **_TEXT | {"head_dim": 32},
        rope_parameters={"rope_type": "default", "rope_theta": 300.0},
    ),
    "gemma3": _GEMMA
    | _config(
        "Gemma3ForCausalLM",
        "gemma3_text",
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 2000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
        final_logit_softcapping=3.0,
    ),
    "gemma3-vision": _config(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        text_config=_GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        vision_config=_SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
        mm_tokens_per_image=16,
    ),
    "smolvlm": _config(
        "Idefics3ForConditionalGeneration",
        "idefics3",
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_SIGLIP,
        scale_factor=2,
        pad_token_id=0,
    ),
}


def write(name, folder, *, tokenizer="gpt2", shards=1, **changes):
    """Write one of CONFIGS, in BF16, with `changes` to its config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": CONFIGS[name] | changes,
        "tokenizer.json": tokenizer_json(tokenizer),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
        "preprocessor_config.json": {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.3, 0.4]},
    }
    all_tensors = list(tensors(name).items())
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else None
    for index, file in enumerate(names or ["model.safetensors"]):
        save(folder / file, dict(all_tensors[index::shards]))
    if names:
        weight_map = {key: names[index % shards] for index, (key, _) in enumerate(all_tensors)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def make_embedder(folder, mode):
    """Turn qwen3 into what sentence-transformers saves: no head, and a tokenizer that closes each text."""
    body = {key.removeprefix("model."): array for key, array in tensors("qwen3").items() if key != "lm_head.weight"}
    save(folder / "model.safetensors", body)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json("qwen", around=("A", "</s>"))))
    return folder


def save(path, arrays):
    """Write float32 arrays as BF16 safetensors, which the library cannot do from numpy."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in arrays.items():
        stored = (array.view(np.uint32) >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": array.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def picture():
    return np.random.RandomState(0).randint(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)


def tensors(name):
    config = CONFIGS[name]
    text = config.get("text_config", config)
    prefix = {"gemma3-vision": "language_model.model.", "smolvlm": "model.text_model."}.get(name, "model.")
    shapes = {prefix + key: shape for key, shape in _decoder_shapes(text).items()}
    if not text.get("tie_word_embeddings", "gemma" in name):
        shapes["lm_head.weight"] = VOCABULARY, WIDTH
    if name == "gemma3-vision":
        shapes |= {f"vision_tower.vision_model.{key}": shape for key, shape in _siglip_shapes().items()}
        shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (WIDTH,)
        shapes["multi_modal_projector.mm_input_projection_weight"] = WIDTH, WIDTH
    if name == "smolvlm":
        shapes |= {f"model.vision_model.{key}": shape for key, shape in _siglip_shapes().items()}
        shapes["model.connector.modality_projection.proj.weight"] = WIDTH, 4 * WIDTH
    return {key: _draw(key, shape) for key, shape in shapes.items()}


def _draw(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # this stream never changes
    if len(shape) == 1:
        return (values / 4 + name.endswith("weight")).astype(np.float32)
    return (values / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def _decoder_shapes(config):
    kind, head = config["model_type"], config["head_dim"]
    projections = {"q": HEADS * head, "k": CACHE_HEADS * head, "v": CACHE_HEADS * head}
    layer = {f"self_attn.{key}_proj.weight": (rows, WIDTH) for key, rows in projections.items()}
    layer |= {"self_attn.o_proj.weight": (WIDTH, HEADS * head), "mlp.down_proj.weight": (WIDTH, INNER)}
    layer |= {"mlp.gate_proj.weight": (INNER, WIDTH), "mlp.up_proj.weight": (INNER, WIDTH)}
    layer |= {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
    if kind == "qwen2" or config.get("attention_bias"):
        layer |= {f"self_attn.{key}_proj.bias": (rows,) for key, rows in projections.items()}
    if config.get("attention_bias"):
        layer["self_attn.o_proj.bias"] = (WIDTH,)
    if kind in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    if kind == "gemma3_text":
        layer |= {"pre_feedforward_layernorm.weight": (WIDTH,), "post_feedforward_layernorm.weight": (WIDTH,)}
    shapes = {f"layers.{index}.{key}": shape for index in range(LAYERS) for key, shape in layer.items()}
    return shapes | {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}


def _siglip_shapes():
    layer = {f"self_attn.{key}_proj": (WIDTH, WIDTH) for key in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER), "layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
    biased = {f"encoder.layers.{index}.{key}": shape for index in range(2) for key, shape in layer.items()}
    biased |= {"embeddings.patch_embedding": (WIDTH, 3, 4, 4), "post_layernorm": (WIDTH,)}
    shapes = {f"{key}.weight": shape for key, shape in biased.items()}
    shapes |= {f"{key}.bias": shape[:1] for key, shape in biased.items()}
    return shapes | {"embeddings.position_embedding.weight": ((IMAGE_SIZE // 4) ** 2, WIDTH)}


def tokenizer_json(name, around=("<s>", "A")):
    normalizer, pre_tokenizer, flags = TOKENIZERS[name]
    tokens, merges = _learn(flags.get("byte_fallback", False))
    tokens = ["<unk>", "<s>", "</s>", *tokens, "<think>"]
    added = [0, 1, 2, len(tokens) - 1]
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    parts = [{"Sequence" if part == "A" else "SpecialToken": {"id": part, "type_id": 0}} for part in around]
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": tokens[index], "special": index < 3, **switches} for index in added],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": [*parts, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]} for n in (1, 2)},
        },
        "model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(tokens[:-1])}, "merges": merges, **flags},
    }


@cache
def _learn(byte_fallback):
    """Merges learned from AWKWARD unsplit. They span every seam, so that a wrong way of splitting shows."""
    texts = [text for text in AWKWARD if "<s>" not in text]
    if byte_fallback:
        lines = [list(line.replace(" ", "▁")) for text in texts for line in text.split("\n")]
        letters = sorted({letter for line in lines for letter in line if letter == "▁" or "!" <= letter <= "я"})
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + letters
    else:
        lines, tokens = [list(spell(text.encode())) for text in texts], list(spell(range(256)))
    merges = []
    while pairs := Counter(
        pair for line in lines for pair in pairwise(line) if {*pair} <= {*tokens} and len("".join(pair)) < 5
    ):
        (left, right), _ = pairs.most_common(1)[0]
        merges.append([left, right])
        tokens += [left + right] * (left + right not in tokens)
        for line in lines:
            for at in range(len(line) - 1):
                if line[at : at + 2] == [left, right]:
                    line[at : at + 2] = [left + right]
    if byte_fallback:  # SentencePiece joins any two pieces that spell a token, and its tokenizer.json lists them all
        merges = [[t[:n], t[n:]] for t in tokens[256:] for n in range(1, len(t)) if {t[:n], t[n:]} <= {*tokens}]
    return tokens, merges
