"""Small real models from Hugging Face, imported once per machine and version of the importer."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

import pannier.store

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_CACHE = platformdirs.user_cache_path("pannier-tests")
_KEPT_VERSIONS = 4  # other checkouts may be testing with theirs


def smollm2() -> Path:
    return _imported(SMOLLM2) / "model.gguf"


def smolvlm() -> tuple[Path, Path]:
    """The model and its projector."""
    return _imported(SMOLVLM) / "model.gguf", _imported(SMOLVLM) / "projector.gguf"


def minilm() -> Path:
    return _imported(MINILM) / "model.gguf"


def multilingual() -> Path:
    return _imported(MULTILINGUAL) / "model.gguf"


def reranker() -> Path:
    return _imported(RERANKER) / "model.gguf"


@cache
def checkpoint(repository: str) -> Path:
    """The folder of safetensors."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "model*.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]))


@cache
def _imported(repository: str) -> Path:
    sources = sorted((Path(pannier.store.__file__).parent / "importers").glob("*.py"))
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    home = _CACHE / repository.replace("/", "--")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if not (home / version).exists():
            from pannier.store.importers import convert

            partial = home / "partial"
            partial.mkdir(exist_ok=True)
            convert(checkpoint(repository), partial, None, lambda done, total: None)
            partial.rename(home / version)
            for old in sorted(home.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_VERSIONS]:
                shutil.rmtree(old)
    return home / version
