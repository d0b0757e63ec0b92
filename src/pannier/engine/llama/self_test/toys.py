"""Models of a few hundred KiB for the checks, with what llama.cpp must make of them."""

import functools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pannier.errors import RunnerError
from pannier.planner.plan import ContextShape, Files

Floats = NDArray[np.floating[Any]]

WIDTH, HEAD, HEADS, VOCABULARY = 256, 64, 4, 259  # one layer, with one key-value head; a token for each byte
FIRST_BYTE = 3
SHAPE = ContextShape(pool_tokens=512, slots=3, batch_tokens=192, max_outputs=24)
CACHE_BYTES = SHAPE.pool_tokens * 2 * HEAD * 2
TOKENS: list[int] = np.random.default_rng(1).integers(0, VOCABULARY, 256).tolist()
TOLERANCE = 0.05  # of the logits' standard deviation

_VISION_WIDTH, _PATCH, _IMAGE = 64, 14, 56


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RunnerError(otherwise)


class Toys:
    """Writes each into a folder when it is first wanted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def llama(self) -> Files:
        keys = {
            "llama.block_count": 1,
            "llama.context_length": 1024,
            "llama.embedding_length": WIDTH,
            "llama.feed_forward_length": WIDTH,
            "llama.attention.head_count": HEADS,
            "llama.attention.head_count_kv": 1,
            "llama.attention.layer_norm_rms_epsilon": 1e-6,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.add_space_prefix": False,
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
            "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256],  # unknown, control and byte
        }
        return Files(self._write("llama", "llama", keys, weights()))

    def projector(self, kind: str) -> tuple[str, int]:
        """The path of a `gemma3` or `qwen2vl_merger` projector with no layers, and the bytes of its weights."""
        width = _VISION_WIDTH
        shapes: dict[str, tuple[int, ...]] = {"v.patch_embd.weight": (width, 3, _PATCH, _PATCH)}
        if kind == "gemma3":
            shapes["v.position_embd.weight"] = (_IMAGE // _PATCH) ** 2, width
            shapes |= {"mm.soft_emb_norm.weight": (width,), "mm.input_projection.weight": (width, WIDTH)}
        else:
            shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
            shapes |= {"mm.0.weight": (width, 4 * width), "mm.0.bias": (width,)}
            shapes |= {"mm.2.weight": (WIDTH, width), "mm.2.bias": (WIDTH,)}
        vision = {
            "block_count": 0,
            "embedding_length": width,
            "feed_forward_length": width,
            "projection_dim": WIDTH,
            "attention.head_count": 1,
            "attention.layer_norm_epsilon": 1e-6,
            "image_size": _IMAGE,
            "patch_size": _PATCH,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        keys = {"clip.projector_type": kind, "clip.has_vision_encoder": True}
        keys |= {f"clip.vision.{key}": value for key, value in vision.items()}
        tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        return self._write(kind, "clip", keys, tensors), sum(each.nbytes for each in tensors.values())

    def _write(self, name: str, architecture: str, keys: dict[str, Any], tensors: dict[str, Any]) -> str:
        if not (path := self._folder / f"{name}.gguf").exists():
            writer = gguf.GGUFWriter(path, architecture)
            kinds = gguf.GGUFValueType
            for key, value in keys.items():
                writer.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))
            for tensor, data in tensors.items():
                writer.add_tensor(tensor, data)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
        return str(path)


@functools.cache
def weights() -> dict[str, Floats]:
    random = np.random.default_rng(0)
    rows = dict.fromkeys(("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), WIDTH)
    rows = {f"blk.0.{name}": count for name, count in (rows | {"attn_k": HEAD, "attn_v": HEAD}).items()}
    rows |= {"token_embd": VOCABULARY, "output": VOCABULARY}
    found: dict[str, Floats] = {
        f"{name}.weight": (random.standard_normal((count, WIDTH)) / WIDTH**0.5).astype(np.float16)
        for name, count in rows.items()
    }
    norms = "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"
    return found | {f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms}


def require_logits(found: Floats, end: int, otherwise: str) -> None:
    """These must be the last rows of the logits of the first `end` TOKENS."""
    expected = _logits()[end - len(found) : end]
    require(len(found) and np.abs(found - expected).max() < TOLERANCE * expected.std(), otherwise)


@functools.cache
def _logits() -> Floats:
    def times(name: str, rows: Floats) -> Floats:
        return np.asarray(rows @ weights()[f"{name}.weight"].T.astype(np.float32))

    def normed(rows: Floats) -> Floats:
        return np.asarray(rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + 1e-6))

    def rotated(rows: Floats) -> Floats:
        turns = np.exp(1j * np.outer(range(count), 10000.0 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)))
        pairs = rows.astype(np.float64).reshape(count, -1, HEAD).view(np.complex128) * turns[:, None]
        return np.asarray(pairs.view(np.float64).swapaxes(0, 1))  # by head, token and channel

    count = len(TOKENS)
    state: Floats = weights()["token_embd.weight"][TOKENS].astype(np.float32)
    queries, keys, values = (times(f"blk.0.attn_{each}", normed(state)) for each in "qkv")
    scores = np.exp(rotated(queries) @ rotated(keys)[0].T / HEAD**0.5) * np.tri(count)
    attended = (scores / scores.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(count, WIDTH)
    state = state + times("blk.0.attn_output", attended)
    gate, up = (times(f"blk.0.ffn_{each}", normed(state)) for each in ("gate", "up"))
    return times("output", normed(state + times("blk.0.ffn_down", gate / (1 + np.exp(-gate)) * up)))
