"""The models that benchmarks run on, by name. Each is made once, and kept in the cache folder."""

import tempfile
from pathlib import Path

import gguf
import platformdirs

from bench import synthetic
from pannier.devices.cores import thread_count
from pannier.engine.llama import quantizing
from pannier.store.importers import convert
from tests.support import pretrained

TRAINED = {"135m": "Q8_0", "360m": "Q8_0", "1.7b": "Q4_K_M"}  # sizes of SmolLM2
NAMES = (*TRAINED, *synthetic.SHAPES)

_CACHE = platformdirs.user_cache_path("pannier-bench")


def path(name):
    if name in TRAINED:
        return smollm2(name, TRAINED[name])
    return _kept(f"random-{name}", lambda folder: synthetic.write(name, folder))


def smollm2(size, quantization):
    def make(folder):
        if quantization == "F16":
            checkpoint = pretrained.checkpoint(f"HuggingFaceTB/SmolLM2-{size.upper()}-Instruct")
            return convert(checkpoint, folder, quantization, lambda done, total: None)[0]
        return requantized(smollm2(size, "F16"), folder / "model.gguf", f"MOSTLY_{quantization}")

    return _kept(f"smollm2-{size}-{quantization}", make)


def requantized(source, target, file_type):
    assert quantizing.quantize(str(source), str(target), gguf.LlamaFileType[file_type], thread_count())
    return target


def _kept(name, make):
    if not (kept := _CACHE / f"{name}.gguf").exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            make(Path(folder)).rename(kept)
    return kept
