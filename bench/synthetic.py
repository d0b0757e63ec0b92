"""Random-weight models of real size at Q4_K_M's types. They cost what real ones do, and read a token per byte."""

from functools import partial
from pathlib import Path

import gguf
import numpy as np

from pannier.planner.plan import Files
from tests.support import shapes, tiny

Q4, Q6 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
_OWN_TOKENS = 256 + len(tiny.SPECIAL_TOKENS)


class Random(shapes.Sparse):
    def tokenizer(self, vocabulary):
        words = {f"<word{n}>": gguf.TokenType.NORMAL for n in range(_OWN_TOKENS, vocabulary)}
        tokenizer = tiny.tokenizer(dict.fromkeys(tiny.SPECIAL_TOKENS, gguf.TokenType.CONTROL) | words)
        for key, value in (tokenizer | {"tokenizer.chat_template": tiny.CHATML}).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            self._writer.add_key_value(key, value, kind)
        self._writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)

    def save(self):
        rng, tensors = np.random.default_rng(0), dict(self._writer.tensors[0])
        blocks = {Q4: _q4_blocks(rng), Q6: _q6_blocks(rng)}
        self._write_header()
        for name, tensor in tensors.items():
            if (choice := blocks.get(tensor.dtype)) is not None:
                data = choice[rng.integers(len(choice), size=tensor.nbytes // choice.shape[1])]
            elif len(tensor.shape) > 1:
                data = rng.standard_normal(tensor.shape, np.float32) / np.float32(tensor.shape[-1] ** 0.5)
            else:
                data = np.full(tensor.shape, -1 if name.endswith("ssm_a") else 1, np.float32)
            if name == "output.weight":
                data[: _OWN_TOKENS * tensor.shape[-1] // 256] = 0  # so that only whole words are written
            self._writer.write_tensor_data(data)
        self._writer.close()
        return str(self._path)


def _llama(folder, kind, **sizes):
    file, width = kind(folder / f"llama-{sizes['width']}.gguf", "llama"), sizes["width"]
    for block, sensitive in file.language(kv_heads=8, vocabulary=128256, context=131072, **sizes):
        file.weights(block, ffn_norm=width)
        file.attention(block, width, width, 1024, "Q4_K", sensitive)
        file.feed_forward(block, width, sizes["hidden"], "Q4_K", sensitive)
    return Files(file.save())


SHAPES = {
    "3b": partial(_llama, layers=28, width=3072, hidden=8192, heads=24),  # Llama 3.2 3B
    "8b": partial(_llama, layers=32, width=4096, hidden=14336, heads=32),  # Llama 3.1 8B
    "moe": partial(shapes.qwen3_30b_a3b, layers=8),
    "hybrid": partial(shapes.qwen35_27b, layers=8),
}


def write(shape, folder):
    return Path(SHAPES[shape](folder, kind=Random).weights)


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
