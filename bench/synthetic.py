"""Random-weight models of real size at Q4_K_M's types. They cost what real ones do, and read a token per byte."""

import gguf
import numpy as np

from tests.support import tiny

Q4, Q6 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# Layers, width, feed-forward, heads, key-value heads: those of Llama 3.2 3B and Llama 3.1 8B.
SHAPES = {"3b": (28, 3072, 8192, 24, 8), "8b": (32, 4096, 14336, 32, 8)}
VOCABULARY = 128256


def write(size, folder):
    layers, width, feed_forward, heads, kv_heads = SHAPES[size]
    rng, kv = np.random.default_rng(0), 128 * kv_heads
    blocks = {Q4: _q4_blocks(rng), Q6: _q6_blocks(rng)}
    matrices = {"token_embd": (Q4, VOCABULARY, width), "output": (Q6, VOCABULARY, width)}
    norms = ["output_norm"]
    for layer in range(layers):
        finer = Q6 if layer % 2 else Q4
        shapes = {"attn_q": (Q4, width, width), "attn_k": (Q4, kv, width), "attn_v": (finer, kv, width)}
        shapes |= {"attn_output": (Q4, width, width), "ffn_down": (finer, width, feed_forward)}
        shapes |= {"ffn_gate": (Q4, feed_forward, width), "ffn_up": (Q4, feed_forward, width)}
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]

    path = folder / f"random-{size}.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": feed_forward}
    sizes |= {"context_length": 131072, "attention.head_count": heads, "attention.head_count_kv": kv_heads}
    for key, value in sizes.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    words = {f"<word{n}>": gguf.TokenType.NORMAL for n in range(256 + len(tiny.SPECIAL_TOKENS), VOCABULARY)}
    tokenizer = tiny.tokenizer(dict.fromkeys(tiny.SPECIAL_TOKENS, gguf.TokenType.CONTROL) | words)
    for key, value in (tokenizer | {"tokenizer.chat_template": tiny.CHATML}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name in norms:
        writer.add_tensor_info(f"{name}.weight", (width,), np.dtype("float32"), 4 * width)
    for name, (kind, rows, columns) in matrices.items():
        byte_count = rows * columns // 256 * blocks[kind].shape[1]
        writer.add_tensor_info(f"{name}.weight", (rows, columns), np.dtype("float32"), byte_count, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _ in norms:
        writer.write_tensor_data(np.ones(width, np.float32))
    for name, (kind, rows, columns) in matrices.items():
        data = blocks[kind][rng.integers(len(blocks[kind]), size=rows * columns // 256)]
        if name == "output":
            data[: (256 + len(tiny.SPECIAL_TOKENS)) * columns // 256] = 0  # so that only whole words are written
        writer.write_tensor_data(data)
    writer.close()
    return path


def _q4_blocks(rng):
    """Two scales, twelve bytes of sub-scales, then nibbles. These scales centre the values on zero."""
    blocks = rng.integers(256, size=(65536, 144), dtype=np.uint8)
    blocks[:, :4] = np.array([1 / 63 / 300, 7.5 / 63 / 300], np.float16).view(np.uint8)
    blocks[:, 4:16] = 255
    return blocks


def _q6_blocks(rng):
    """Six-bit values, sixteen sub-scales, then the scale."""
    blocks = rng.integers(256, size=(65536, 210), dtype=np.uint8)
    blocks[:, 192:208] = rng.choice(np.array([-1, 1], np.int8), (65536, 16)).view(np.uint8)
    blocks[:, 208:] = np.array([1 / 1200], np.float16).view(np.uint8)
    return blocks
