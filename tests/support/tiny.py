"""Seeded random-weight GGUFs that are small enough to write in a test and that llama.cpp really runs.

Token n is byte n, and the special tokens follow, so a prompt has one token per byte. Left to themselves the models
write printable ASCII and never end: an answer runs to its limit, has one character per token, and tokenizes back to
the tokens that made it. Attention is sharp, so that a wrong cache entry or position changes the logits.
"""

import hashlib
from dataclasses import dataclass

import gguf
import numpy as np

ARCHITECTURES = ("llama", "gemma3", "qwen35", "qwen2vl", "qwen3moe")
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = (
    *("<bos>", "<|im_start|>", "<|im_end|>"),
    *("<start_of_image>", "<end_of_image>", "<|vision_start|>", "<|vision_end|>"),
)
BOS, END = 256, 258
HEAD = 64  # the smallest head that every backend has flash attention for
EXPERTS = 4


@dataclass(frozen=True)
class Spec:
    """What `write` lets a test override. Width 1024 and feed-forward 2048 make 36 MiB a layer in F32."""

    layers: int = 4
    width: int = 128  # a multiple of 128
    feed_forward: int = 256
    vocabulary: int = 288  # ids past the special tokens are made-up words; beyond 288 they can be sampled
    context: int = 8192
    template: str | None = CHATML
    tensor_type: str = "F32"  # or F16, BF16, Q8_0, Q4_0
    seed: int = 0
    window: int = 32  # gemma3's sliding window
    add_bos: bool = False
    ends: bool = False  # whether the end token can be sampled


def write(arch, folder, **overrides):
    """Write a model of one of ARCHITECTURES and return its path. Odd layers of gemma3 and qwen35 see everything."""
    spec = Spec(**overrides)
    draw = Draw(spec.seed)
    words = [f"<word{n}>" for n in range(256 + len(SPECIAL_TOKENS), spec.vocabulary)]
    metadata = {
        **hyperparameters(arch, spec),
        **tokenizer(
            dict.fromkeys(SPECIAL_TOKENS, gguf.TokenType.CONTROL) | dict.fromkeys(words, gguf.TokenType.NORMAL)
        ),
        "tokenizer.ggml.add_bos_token": spec.add_bos,
        "tokenizer.chat_template": spec.template,
    }
    tensors = _ends(arch, spec, draw)
    for index in range(spec.layers):
        tensors |= {f"blk.{index}.{name}": data for name, data in _layer(arch, spec, index, draw).items()}
    return save(named(folder, arch, spec), arch, metadata, tensors, spec.tensor_type)


def lora(arch, folder, *, seed=1, rank=4, **overrides):
    """Write an adapter that changes the answers of `write(arch, folder, **overrides)`."""
    spec, draw = Spec(**overrides), Draw(seed)
    suffix, experts = ("_exps", (EXPERTS,)) if arch == "qwen3moe" else ("", ())
    tensors = {}
    for index in range(spec.layers):
        name = f"blk.{index}.ffn_up{suffix}.weight"
        tensors[f"{name}.lora_a"] = draw.matrix(*experts, rank, spec.width)
        tensors[f"{name}.lora_b"] = draw.matrix(*experts, spec.feed_forward, rank)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(rank)}
    return save(named(folder, f"{arch}-lora", (spec, seed, rank)), arch, metadata, tensors)


def projector(
    arch,
    folder,
    *,
    text_width=Spec.width,
    width=64,
    layers=2,
    feed_forward=128,
    image_size=224,
    seed=2,
    most_tokens=None,
):
    """Write a projector for a gemma3 or qwen2vl model of width `text_width`.

    For gemma3 every image is (image_size / 56)² tokens, 16 by default. For qwen2vl it is one token per 28 x 28 pixels,
    at least 8 and at most `most_tokens`, or 4,096.
    """
    draw, patch = Draw(seed), 14
    vision = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": feed_forward,
        "projection_dim": text_width,
        "attention.head_count": width // HEAD,
        "attention.layer_norm_epsilon": 1e-6,
        "image_size": image_size,
        "image_max_pixels": most_tokens and most_tokens * (2 * patch) ** 2,
        "patch_size": patch,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {
        "general.type": "mmproj",
        "clip.projector_type": {"gemma3": "gemma3", "qwen2vl": "qwen2vl_merger"}[arch],
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }

    def linear(name, rows, columns):
        return {f"{name}.weight": draw.matrix(rows, columns), f"{name}.bias": draw.values(rows, deviation=0.1)}

    def norm(name):
        return {f"{name}.weight": _ones(width), f"{name}.bias": draw.values(width, deviation=0.1)}

    def patches():
        return draw.matrix(width, 3 * patch * patch, gain=2).reshape(width, 3, patch, patch)

    tensors = {"v.patch_embd.weight": patches(), **norm("v.post_ln")}
    for block in (f"v.blk.{index}" for index in range(layers)):
        for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
            tensors |= linear(f"{block}.{name}", width, width)
        tensors |= linear(f"{block}.ffn_up", feed_forward, width) | linear(f"{block}.ffn_down", width, feed_forward)
        tensors |= norm(f"{block}.ln1") | norm(f"{block}.ln2")
    if arch == "gemma3":
        tensors["v.position_embd.weight"] = draw.values((image_size // patch) ** 2, width, deviation=0.5)
        tensors["mm.soft_emb_norm.weight"] = _ones(width)
        tensors["mm.input_projection.weight"] = draw.matrix(text_width, width).T.copy()
    else:
        tensors["v.patch_embd.weight.1"] = patches()
        tensors |= linear("mm.0", 4 * width, 4 * width) | linear("mm.2", text_width, 4 * width)
    return save(named(folder, f"{arch}-projector", (vision, seed)), "clip", metadata, tensors)


class Draw:
    """Weights from one seeded stream."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)

    def values(self, *shape, deviation=1.0):
        data = self._random.random(shape, dtype=np.float32)  # uniform is several times faster than normal
        data -= 0.5
        data *= deviation * 12**0.5
        return data

    def matrix(self, *shape, gain=1.0):
        """A matrix that multiplies the size of its input by `gain`."""
        return self.values(*shape, deviation=gain / shape[-1] ** 0.5)


def named(folder, stem, variant):
    return folder / f"{stem}-{hashlib.sha256(repr(variant).encode()).hexdigest()[:8]}.gguf"


def save(path, arch, metadata, tensors, tensor_type="F32"):
    """Write a GGUF. Keys whose value is None are left out, and only weight matrices take `tensor_type`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, arch)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if tensor_type == "F32" else f"MOSTLY_{tensor_type}"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in metadata.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, data in tensors.items():
        is_matrix = data.ndim > 1 and data.shape[-1] % 32 == 0 and not name.endswith("_inp.weight")
        kind = gguf.GGMLQuantizationType[tensor_type if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def spell(piece):
    """Bytes as a byte-level BPE vocabulary writes them."""
    return "".join(_LETTERS[byte] for byte in piece)


_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
_LETTERS = {byte: chr(byte) for byte in _SHOWN} | {byte: chr(256 + n) for n, byte in enumerate(_HIDDEN)}


def tokenizer(extra, end=END):
    """The keys of a vocabulary of the 256 bytes and then `extra`, which maps each token to its type."""
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*spell(range(256)), *extra],
        "tokenizer.ggml.token_type": [int(kind) for kind in [gguf.TokenType.NORMAL] * 256 + [*extra.values()]],
        "tokenizer.ggml.merges": ["ÿ ÿ"],  # one is required; no UTF-8 text has this byte
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": end,
    }


def hyperparameters(arch, spec):
    heads = spec.width // HEAD
    keys = {
        "block_count": spec.layers,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": spec.feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": heads // 2,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10000.0,
    }
    keys |= {
        "llama": {},
        "gemma3": {"attention.sliding_window": spec.window, "attention.sliding_window_pattern": 2},
        "qwen2vl": {"rope.dimension_sections": [8, 12, 12, 0]},
        "qwen3moe": {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": spec.feed_forward},
        "qwen35": {
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 2,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": spec.width,
            "ssm.state_size": HEAD,
            "ssm.time_step_rank": heads,
            "ssm.group_count": heads // 2,
        },
    }[arch]
    return {f"{arch}.{key}": value for key, value in keys.items()}


def _ends(arch, spec, draw):
    """The first and last tensors. No layer writes channel 0, so the output reads it as a bias against some tokens."""
    embedding = draw.values(spec.vocabulary, spec.width)
    embedding[:, 0] = 4
    output = draw.matrix(spec.vocabulary, spec.width, gain=3)
    output -= embedding * (16 / spec.width)  # against stuttering, which would hide a wrong cache
    output[:, 0] = 0
    output[:32, 0] = output[127 : Spec.vocabulary, 0] = -20
    if spec.ends:
        output[END, 0] = 0.5
    if arch == "gemma3":
        embedding /= spec.width**0.5  # its graph multiplies by this
    return {"token_embd.weight": embedding, "output_norm.weight": _ones(spec.width), "output.weight": output}


def _layer(arch, spec, index, draw):
    mixer = _delta_net(spec, draw) if arch == "qwen35" and index % 2 == 0 else _attention(arch, spec, draw)
    norms = {
        "gemma3": ("ffn_norm", "post_attention_norm", "post_ffw_norm"),
        "qwen35": ("post_attention_norm",),
    }.get(arch, ("ffn_norm",))
    tensors = {f"{norm}.weight": _ones(spec.width) for norm in ("attn_norm", *norms)}
    if arch == "gemma3":
        tensors["post_ffw_norm.weight"] /= 2
    return tensors | mixer | _feed_forward(arch, spec, draw)


def _attention(arch, spec, draw):
    width, sharpness = spec.width, 3.0
    tensors = {
        "attn_q.weight": draw.matrix(width * (2 if arch == "qwen35" else 1), width, gain=sharpness),
        "attn_k.weight": draw.matrix(width // 2, width),
        "attn_v.weight": draw.matrix(width // 2, width),
        "attn_output.weight": _into_residual(draw.matrix(width, width, gain=2 if arch == "qwen35" else 1)),
    }
    if arch in ("gemma3", "qwen35", "qwen3moe"):
        tensors |= {"attn_q_norm.weight": _ones(HEAD) * sharpness, "attn_k_norm.weight": _ones(HEAD)}
    return tensors


def _delta_net(spec, draw):
    width, heads = spec.width, spec.width // HEAD
    return {
        "attn_qkv.weight": draw.matrix(2 * width, width),
        "attn_gate.weight": draw.matrix(width, width),
        "ssm_conv1d.weight": draw.matrix(2 * width, 4),
        "ssm_dt.bias": np.zeros(heads, np.float32),
        "ssm_a": _ones(heads) * -0.005,  # slow decay: the state remembers hundreds of tokens
        "ssm_beta.weight": draw.matrix(heads, width),
        "ssm_alpha.weight": draw.matrix(heads, width),
        "ssm_norm.weight": _ones(HEAD),
        "ssm_out.weight": _into_residual(draw.matrix(width, width)),
    }


def _feed_forward(arch, spec, draw):
    suffix, experts = ("_exps", (EXPERTS,)) if arch == "qwen3moe" else ("", ())
    tensors = {
        f"ffn_gate{suffix}.weight": draw.matrix(*experts, spec.feed_forward, spec.width),
        f"ffn_up{suffix}.weight": draw.matrix(*experts, spec.feed_forward, spec.width),
        f"ffn_down{suffix}.weight": _into_residual(draw.matrix(*experts, spec.width, spec.feed_forward)),
    }
    if experts:
        # Rounding can tip a near tie between the second and third expert. With opposed pairs that is rare, as the
        # second always scores above zero and the third below, and the steep router gives it almost no weight.
        router = draw.matrix(EXPERTS // 2, spec.width, gain=8)
        tensors["ffn_gate_inp.weight"] = np.concatenate([router, -router])
    return tensors


def _into_residual(matrix):
    matrix[..., 0, :] = 0
    return matrix


def _ones(length):
    return np.ones(length, np.float32)
