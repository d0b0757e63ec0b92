"""A tiny XLM-RoBERTa with a Unigram tokenizer, and what the reference implementations compute for it.

To record `roberta.json` again, run `python -m tests.store.importers.roberta` where sentence-transformers is installed.
"""

import base64
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support import pretrained, tiny

SENTENCES = ["Crème brûlée à 12,50 € — 東京で食べた!", "  Ｗｉｄｅ\tﬁgures\n\nПривет  ", "", "word " * 300]
QUERY, TEXTS = "a cab", ["A bad  cab", "c?? ba", ""]
RECORDED = Path(__file__).with_suffix(".json")

_WIDTH = 32
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")
_SCORES = {"▁": -3.0, "a": -2.0, "b": -2.0, "c": -2.0, "d": -2.0, "▁a": -2.5, "ab": -1.0, "▁ca": -3.0, "▁c": -3.5}


def write(folder, *, ranks=False):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["XLMRobertaForSequenceClassification" if ranks else "XLMRobertaModel"],
        "model_type": "xlm-roberta",
        "id2label": {"0": "score"},
        "vocab_size": 16,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 34,
        "type_vocab_size": 1,
        "pad_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    save_file(_tensors(ranks), folder / "model.safetensors")
    return folder


def _tensors(ranks):
    draw, prefix = tiny.Draw(0), "roberta." if ranks else ""
    layer = f"{prefix}encoder.layer.0"
    tables = {"word": 16, "position": 34, "token_type": 1}
    tensors = {
        f"{prefix}embeddings.{kind}_embeddings.weight": draw.values(rows, _WIDTH) for kind, rows in tables.items()
    }
    linears = dict.fromkeys((f"{layer}.attention.self.{part}" for part in ("query", "key", "value")), _WIDTH)
    linears |= dict.fromkeys(
        (f"{layer}.{part}.dense" for part in ("attention.output", "intermediate", "output")), _WIDTH
    )
    linears |= {"classifier.dense": _WIDTH, "classifier.out_proj": 1} if ranks else {"pooler.dense": _WIDTH}
    for name, rows in linears.items():
        tensors |= {f"{name}.weight": draw.matrix(rows, _WIDTH), f"{name}.bias": draw.values(rows, deviation=0.1)}
    for name in (f"{prefix}embeddings", f"{layer}.attention.output", f"{layer}.output"):
        scale, shift = draw.values(2, _WIDTH, deviation=0.1)
        tensors |= {f"{name}.LayerNorm.weight": 1 + scale, f"{name}.LayerNorm.bias": shift}
    return tensors


def _tokenizer():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": text, "special": True} | flags for n, text in enumerate(_SPECIAL)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(_charsmap()).decode()},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
        | dict.fromkeys(("trim_offsets", "add_prefix_space"), True),
        "model": {"type": "Unigram", "unk_id": 3, "vocab": [*((text, 0.0) for text in _SPECIAL), *_SCORES.items()]},
    }


def _charsmap():
    """A double-array trie with the one rule "A" to "a". A unit has its offset from bit 10, a leaf flag and a label."""
    units = [0] * 768
    units[0] = 256 << 10
    units[256 ^ ord("A")] = (256 ^ ord("A") ^ 512) << 10 | 1 << 8 | ord("A")
    units[512] = 1 << 31
    return struct.pack("<I768I", 4 * len(units), *units) + b"a\0"


def _record(folder):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    encode = Tokenizer.from_str(json.dumps(_tokenizer())).encode
    embedder = transformers.AutoModel.from_pretrained(write(folder / "embedder"))
    reranker = transformers.AutoModelForSequenceClassification.from_pretrained(write(folder / "reranker", ranks=True))
    with torch.no_grad():
        yield "vectors", [embedder(torch.tensor([encode(text).ids]))[0][0].mean(0).tolist() for text in TEXTS]
        yield "scores", [reranker(torch.tensor([encode(QUERY, text).ids])).logits.item() for text in TEXTS]
    yield "multilingual", SentenceTransformer(pretrained.MULTILINGUAL).encode(SENTENCES)[:, :64]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {key: np.array(values, float).round(4).tolist() for key, values in _record(Path(scratch))}
    RECORDED.write_text(json.dumps(found, separators=(",", ":")) + "\n")
