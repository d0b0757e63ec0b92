"""What transformers and sentence-transformers compute for the tests' inputs, recorded in references.json.

To record it again, run `python -m tests.support.references` where torch, sentence-transformers and gguf are installed.
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.support import checkpoints

LONG = " ".join(f"Sentence number {n} is about topic {n * n % 17}." for n in range(100))
TEXTS = ["The quick brown fox jumps over the lazy dog.", "", "Crème brûlée à 12,50 € — 東京で食べた!", LONG]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "A panda eats bamboo.",
    "",
    LONG,
]
LOGITS = 24  # of the last position
FEATURES = 2  # of each of an image's tokens

_FILE = Path(__file__).with_suffix(".json")


@cache
def recorded(key):
    return np.array(json.loads(_FILE.read_text())[key], np.float32)


def cosines(rows, others):
    return (rows * others).sum(-1) / np.linalg.norm(rows, axis=-1) / np.linalg.norm(others, axis=-1)


def _tiny(name, folder):
    import torch
    import transformers

    checkpoints.write(name, folder)
    kind = getattr(transformers, checkpoints.CONFIGS[name]["architectures"][0])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    model.requires_grad_(False)
    output = model(torch.tensor([checkpoints.TOKENS]), output_hidden_states=True)
    yield f"{name} logits", output.logits[0, -1, :LOGITS]
    if name == "qwen3":
        yield "qwen3 lasttoken", output.hidden_states[-1][0, -1]
        yield "qwen3 mean_tokens", output.hidden_states[-1][0].mean(0)
    if "vision_config" in checkpoints.CONFIGS[name]:
        scaling = json.loads((folder / "preprocessor_config.json").read_text())
        pixels = (checkpoints.picture() / 255 - scaling["image_mean"]) / scaling["image_std"]
        pixels = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
        features = model.get_image_features(pixels[None] if name == "smolvlm" else pixels).pooler_output
        yield f"{name} image", features[0][:, :FEATURES]


def _record():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    for name in checkpoints.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            yield from _tiny(name, Path(folder))
    yield "minilm", SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    yield "reranker", reranker.predict([(QUERY, document) for document in DOCUMENTS])


if __name__ == "__main__":
    lines = [f'"{key}": {np.asarray(values, float).round(4).tolist()}' for key, values in _record()]
    _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
