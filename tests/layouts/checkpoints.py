"""Tiny random checkpoints, laid out like the published ones that Ollama's library was converted from.

`record.py` notes each one's tensor shapes and its logits under transformers; the weights come from their names.
"""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from tests.layouts.configs import CONFIGS, IDS, PICTURES, SPECIAL, VOCABULARY
from tests.support import tiny

RECORDED = Path(__file__).with_name("recorded")
PROMPT = [33 + (n * n * 7 + n) % 90 for n in range(100)]
BEFORE_IMAGE, AFTER_IMAGE = "ab", "cd"


def picture(name):
    rows, columns, _ = PICTURES[name]
    return np.random.default_rng(0).integers(0, 256, (rows, columns, 3), dtype=np.uint8)


def sound():
    """A second at 16 kHz: a rising tone in noise."""
    seconds = np.arange(16000) / 16000
    noise = np.random.default_rng(0).random(len(seconds)) - 0.5
    return (0.3 * np.sin(2 * np.pi * 3000 * seconds**2) + 0.1 * noise).astype(np.float32)


def dense_layers():
    """EmbeddingGemma's, which follow the pooling."""
    return {
        name: weights(name, shape) for name, shape in (("dense.0.weight", (96, 128)), ("dense.1.weight", (128, 96)))
    }


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def weights(name, shape):
    """A tensor's values: bytes for the MXFP4 parts, otherwise floats that bfloat16 holds exactly."""
    seed = zlib.crc32(name.encode())
    if name.endswith(("_blocks", "_scales")):
        low, high = (0, 256) if name.endswith("_blocks") else (121, 124)
        return (low + (high - low) * np.random.default_rng(seed).random(shape)).astype(np.uint8)
    if name.endswith(("_min", "_max")):
        return np.full(shape, (1 + seed % 8 / 4) * (-1 if name.endswith("_min") else 1), np.float32)
    if len(shape) == 1 or name.endswith("bias"):
        centre = 1 if name.endswith(("weight", "scale", "scalar")) else -3 if name.endswith("A_log") else 0
        values = centre + tiny.Draw(seed).values(*shape, deviation=0.2)
    else:
        fan_in = shape[-1] if "experts" in name else math.prod(shape[1:])
        gain = 6 if "embed_tokens" in name or "pos_embed" in name or "position_embedding" in name else 1.3
        values = tiny.Draw(seed).values(*shape, deviation=gain / fan_in**0.5)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def tensors(name, shapes):
    found = {key: weights(key, shape) for key, shape in shapes.items()}
    if name.startswith(("gemma3n", "gemma4")):
        # These do not scale attention down. With weights near 1, each layer would multiply the errors of rounding.
        found |= {key: values / 4 for key, values in found.items() if "q_norm" in key}
    if name == "gemma3n":
        found |= {key: values / 4 for key, values in found.items() if "post_" in key or "_coefs" in key}
    return found


def write(name, folder, shapes):
    """Write the checkpoint as a folder that Ollama can convert."""
    folder.mkdir(parents=True)
    files = {"config.json": CONFIGS[name], "tokenizer.json": _tokenizer_json(name)}
    if name in PICTURES:
        files["preprocessor_config.json"] = PICTURES[name][2] | {
            "size": {"shortest_edge": 4096, "longest_edge": 1 << 24}
        }
    if "gemma3" in CONFIGS[name]["model_type"]:
        (folder / "tokenizer.model").write_bytes(_sentencepiece())
        files["added_tokens.json"] = {"<beyond the embeddings>": VOCABULARY}  # as in Gemma 3 1B
    if name == "llama4":
        files["tokenizer_config.json"] = {"eos_token": "<eos>"}
        files["generation_config.json"] = {"eos_token_id": [IDS["<eos>"], IDS["[IMG_END]"]]}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    _write_safetensors(folder / "model.safetensors", tensors(name, shapes))


def _write_safetensors(path, tensors):
    """The safetensors package cannot write bfloat16 from numpy."""
    header, data = {}, bytearray()
    for name, values in tensors.items():
        kind, stored = ("U8", values) if values.dtype == np.uint8 else ("BF16", values.ravel().view(np.uint16)[1::2])
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def _tokenizer_json(name):
    added = [{"id": n, "content": token, "special": True} for token, n in IDS.items()]
    vocabulary = {letter: n for n, letter in enumerate(tiny.spell(range(256)))}
    merges = ["ÿ ÿ"]
    if name.startswith("gemma4"):  # letters, with bytes to fall back on
        vocabulary = {chr(n) if 32 < n < 127 else f"<0x{n:02X}>": n for n in range(256)}
        vocabulary, merges = vocabulary | {"▁": 256 + len(SPECIAL), "▁a": 257 + len(SPECIAL)}, ["▁ a"]
    return {"added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}


def _sentencepiece():
    """A SentencePiece protobuf with the same ids. Like Gemma's, it has its special tokens as user-defined pieces."""
    byte, user_defined = 6, 4
    pieces = [(f"<0x{n:02X}>", byte) for n in range(256)] + [(token, user_defined) for token in SPECIAL]
    pieces += [(f"<unused{n}>", user_defined) for n in range(len(pieces), VOCABULARY)]
    messages = [bytes([10, len(text)]) + text.encode() + bytes([24, kind]) for text, kind in pieces]
    return b"".join(bytes([10, len(message)]) + message for message in messages)
