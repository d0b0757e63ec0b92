"""Large models at their true dimensions and tensor types, as a header followed by a hole. For dry runs only.

The files take no space, but their length is real: never read, hash or copy one.
"""

import math
import os

import gguf
import numpy as np

from pannier.planner.plan import Files


class Sparse:
    """A GGUF under construction. Dimensions are given as (outputs, inputs)."""

    def __init__(self, path, architecture):
        self._writer, self._path, self._architecture = gguf.GGUFWriter(path, architecture), path, architecture
        self._data_bytes = 0

    def keys(self, prefix="", **values):
        for name, value in values.items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
            self._writer.add_key_value(".".join(filter(None, (self._architecture, prefix, name))), value, kind)

    def tensor(self, name, kind, *shape):
        kind = gguf.GGMLQuantizationType[kind]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        self._writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        self._data_bytes += gguf.GGUFWriter.ggml_pad(size, 32)

    def weights(self, prefix, **tensors):
        """A bare number stands for a vector in F32."""
        for name, spec in tensors.items():
            self.tensor(f"{prefix}{name}.weight", *(("F32", spec) if isinstance(spec, int) else spec))

    def tokenizer(self, vocabulary):
        self._writer.add_tokenizer_model("none")

    def language(self, *, layers, width, hidden, heads, kv_heads, vocabulary, context, table="Q4_K", head="Q6_K"):
        """Write what every language model has, and yield each layer's prefix with the type of its sensitive weights."""
        self.tokenizer(vocabulary)
        self.keys(block_count=layers, embedding_length=width, feed_forward_length=hidden)
        self.keys(vocab_size=vocabulary, context_length=context)
        self.keys("attention", head_count=heads, head_count_kv=kv_heads, layer_norm_rms_epsilon=1e-6)
        self.weights("", token_embd=(table, vocabulary, width), output_norm=width)
        if head:
            self.weights("", output=(head, vocabulary, width))
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third one between.
        plain = set(range(layers // 8, 7 * layers // 8)) - set(range(layers // 8 + 2, layers, 3))
        for index in range(layers):
            self.weights(f"blk.{index}.", attn_norm=width)
            yield f"blk.{index}.", "Q4_K" if index in plain else "Q6_K"

    def attention(self, block, width, queries, keys, kind, value_kind, gated=False):
        self.weights(block, attn_q=(kind, queries * (1 + gated), width), attn_output=(kind, width, queries))
        self.weights(block, attn_k=(kind, keys, width), attn_v=(value_kind, keys, width))

    def feed_forward(self, block, width, hidden, kind, down_kind, suffix="", *stack):
        for name in ("gate", "up"):
            self.tensor(f"{block}ffn_{name}{suffix}.weight", kind, *stack, hidden, width)
        self.tensor(f"{block}ffn_down{suffix}.weight", down_kind, *stack, width, hidden)

    def experts(self, block, width, hidden, count, down_kind):
        self.weights(block, ffn_gate_inp=("F32", count, width))
        self.feed_forward(block, width, hidden, "Q4_K", down_kind, "_exps", count)

    def _write_header(self):
        self._writer.write_header_to_file()
        self._writer.write_kv_data_to_file()
        self._writer.write_ti_data_to_file()

    def save(self):
        self._write_header()
        self._writer.close()
        os.truncate(self._path, gguf.GGUFWriter.ggml_pad(self._path.stat().st_size, 32) + self._data_bytes)
        return str(self._path)


def qwen2vl_7b(folder):
    """Q8_0."""
    file, width = Sparse(folder / "qwen2vl-7b.gguf", "qwen2vl"), 3584
    file.keys("rope", dimension_sections=[16, 24, 24, 0])
    sizes = {"layers": 28, "hidden": 18944, "heads": 28, "kv_heads": 4, "vocabulary": 152064, "context": 32768}
    for block, _ in file.language(width=width, table="Q8_0", head="Q8_0", **sizes):
        file.weights(block, ffn_norm=width)
        file.attention(block, width, width, 512, "Q8_0", "Q8_0")
        file.feed_forward(block, width, 18944, "Q8_0", "Q8_0")
        for name, size in (("q", width), ("k", 512), ("v", 512)):
            file.tensor(f"{block}attn_{name}.bias", "F32", size)
    return Files(file.save())


def phi4_14b(folder):
    file, width, hidden = Sparse(folder / "phi4-14b.gguf", "phi3"), 5120, 17920
    file.keys("rope", dimension_count=128)
    file.keys("attention", sliding_window=131072)
    sizes = {"layers": 40, "heads": 40, "kv_heads": 10, "vocabulary": 100352, "context": 16384}
    for block, sensitive in file.language(width=width, hidden=hidden, **sizes):
        file.weights(block, attn_qkv=("Q5_K", 7680, width), attn_output=("Q4_K", width, width), ffn_norm=width)
        file.weights(block, ffn_up=("Q4_K", 2 * hidden, width), ffn_down=(sensitive, width, hidden))
    return Files(file.save())


def qwen3_8b(folder):
    """As Ollama publishes it, with its values in F16."""
    file, width = Sparse(folder / "qwen3-8b.gguf", "qwen3"), 4096
    sizes = {"layers": 36, "hidden": 12288, "heads": 32, "kv_heads": 8, "vocabulary": 151936, "context": 40960}
    for block, sensitive in file.language(width=width, **sizes):
        file.weights(block, ffn_norm=width, attn_q_norm=128, attn_k_norm=128)
        file.attention(block, width, width, 1024, "Q4_K", "F16")
        file.feed_forward(block, width, 12288, "Q4_K", sensitive)
    return Files(file.save())


def qwen3_30b_a3b(folder, kind=Sparse, layers=48):
    file, width = kind(folder / "qwen3-30b-a3b.gguf", "qwen3moe"), 2048
    file.keys(expert_count=128, expert_used_count=8, expert_feed_forward_length=768)
    file.keys("attention", key_length=128, value_length=128)
    sizes = {"layers": layers, "hidden": 6144, "heads": 32, "kv_heads": 4, "vocabulary": 151936, "context": 40960}
    for block, sensitive in file.language(width=width, **sizes):
        file.weights(block, ffn_norm=width, attn_q_norm=128, attn_k_norm=128)
        file.attention(block, width, 4096, 512, "Q4_K", sensitive)
        file.experts(block, width, 768, 128, sensitive)
    return Files(file.save())


def gemma3_12b(folder):
    """With its projector."""
    file, width = Sparse(folder / "gemma3-12b.gguf", "gemma3"), 3840
    file.keys("attention", key_length=256, value_length=256, sliding_window=1024)
    sizes = {"layers": 48, "hidden": 15360, "heads": 16, "kv_heads": 8, "vocabulary": 262144, "context": 131072}
    for block, sensitive in file.language(width=width, table="Q6_K", head=None, **sizes):
        file.weights(block, post_attention_norm=width, ffn_norm=width, post_ffw_norm=width)
        file.weights(block, attn_q_norm=256, attn_k_norm=256)
        file.attention(block, width, 4096, 2048, "Q4_K", sensitive)
        file.feed_forward(block, width, 15360, "Q4_K", sensitive)
    return Files(file.save(), _siglip(folder / "gemma3-12b-projector.gguf", width))


def _siglip(path, text_width):
    file, width, hidden = Sparse(path, "clip"), 1152, 4304

    def biased(name, kind, *shape):
        file.tensor(f"v.{name}.weight", kind, *shape)
        file.tensor(f"v.{name}.bias", "F32", shape[0])

    file.keys(has_vision_encoder=True, projector_type="gemma3", use_gelu=True)
    file.keys("vision", block_count=27, embedding_length=width, feed_forward_length=hidden, projection_dim=text_width)
    file.keys("vision", image_size=896, patch_size=14, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    file.keys("vision.attention", head_count=16, layer_norm_epsilon=1e-6)
    file.weights("mm.", input_projection=("F16", width, text_width), soft_emb_norm=width)
    file.weights("v.", position_embd=("F32", 64 * 64, width))
    biased("patch_embd", "F32", width, 3, 14, 14)
    biased("post_ln", "F32", width)
    for index in range(27):
        for name in ("ln1", "ln2"):
            biased(f"blk.{index}.{name}", "F32", width)
        for name in ("q", "k", "v", "out"):
            biased(f"blk.{index}.attn_{name}", "F16", width, width)
        biased(f"blk.{index}.ffn_up", "F16", hidden, width)
        biased(f"blk.{index}.ffn_down", "F16", width, hidden)
    return file.save()


def qwen35_27b(folder, kind=Sparse, layers=64):
    file, width, inner = kind(folder / "qwen35-27b.gguf", "qwen35"), 5120, 6144
    file.keys(full_attention_interval=4)
    file.keys("attention", key_length=256, value_length=256)
    file.keys("rope", dimension_count=64, dimension_sections=[11, 11, 10, 0])
    file.keys("ssm", conv_kernel=4, state_size=128, group_count=16, time_step_rank=48, inner_size=inner)
    sizes = {"layers": layers, "hidden": 17408, "heads": 24, "kv_heads": 4, "vocabulary": 248320, "context": 262144}
    for number, (block, sensitive) in enumerate(file.language(width=width, **sizes), start=1):
        file.weights(block, post_attention_norm=width)
        file.feed_forward(block, width, 17408, "Q4_K", sensitive)
        if number % 4 == 0:
            file.weights(block, attn_q_norm=256, attn_k_norm=256)
            file.attention(block, width, inner, 1024, "Q4_K", sensitive, gated=True)
            continue
        file.weights(block, attn_qkv=(sensitive, 10240, width), attn_gate=("Q4_K", inner, width))
        file.weights(block, ssm_conv1d=("F32", 10240, 4), ssm_norm=128, ssm_out=("Q4_K", width, inner))
        file.weights(block, ssm_alpha=("Q4_K", 48, width), ssm_beta=("Q4_K", 48, width))
        file.tensor(f"{block}ssm_a", "F32", 48)
        file.tensor(f"{block}ssm_dt.bias", "F32", 48)
    return Files(file.save())


def deepseek_671b(folder):
    """In the older layout, whose cache holds whole keys and values."""
    file, width, heads = Sparse(folder / "deepseek-671b.gguf", "deepseek2"), 7168, 128
    file.keys(leading_dense_block_count=3, expert_count=256, expert_used_count=8, expert_shared_count=1)
    file.keys(expert_feed_forward_length=2048, expert_weights_scale=2.5, expert_weights_norm=True, expert_gating_func=2)
    file.keys("attention", key_length=192, value_length=128, q_lora_rank=1536, kv_lora_rank=512)
    file.keys("rope", dimension_count=64)
    sizes = {"layers": 61, "hidden": 18432, "heads": heads, "kv_heads": heads, "vocabulary": 129280, "context": 163840}
    for index, (block, sensitive) in enumerate(file.language(width=width, **sizes)):
        file.weights(block, attn_q_a=("Q4_K", 1536, width), attn_q_a_norm=1536, attn_q_b=("Q4_K", heads * 192, 1536))
        file.weights(block, attn_kv_a_mqa=("Q4_K", 576, width), attn_kv_a_norm=512)
        file.weights(block, attn_kv_b=("Q4_K", heads * 256, 512), attn_output=("Q4_K", width, heads * 128))
        file.weights(block, ffn_norm=width)
        if index < 3:
            file.feed_forward(block, width, 18432, "Q4_K", sensitive)
        else:
            file.experts(block, width, 2048, 256, sensitive)
            file.feed_forward(block, width, 2048, "Q4_K", sensitive, "_shexp")
            file.tensor(f"{block}exp_probs_b.bias", "F32", 256)
    return Files(file.save())
