"""Hugging Face checkpoints to GGUF, without torch. This package imports numpy and gguf, so import it late."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pannier.errors import InvalidRequestError
from pannier.store.header import Header
from pannier.store.importers import adapters, bert, decoders, vision
from pannier.store.importers.checkpoint import Checkpoint
from pannier.store.importers.writing import QUANTIZATIONS, LazyGguf, write, write_hollow

__all__ = ["QUANTIZATIONS", "check", "check_supported", "convert", "convert_adapter", "outline"]

Importer = Callable[[Checkpoint], LazyGguf]

# For each class of transformers, what describes the model and then its projector.
_IMPORTERS: dict[str, tuple[Importer, ...]] = {
    "LlamaForCausalLM": (decoders.llama,),
    "LlamaModel": (decoders.llama,),
    "MistralForCausalLM": (decoders.mistral,),
    "MistralModel": (decoders.mistral,),
    "Qwen2ForCausalLM": (decoders.qwen2,),
    "Qwen2Model": (decoders.qwen2,),
    "Qwen3ForCausalLM": (decoders.qwen3,),
    "Qwen3Model": (decoders.qwen3,),
    "Gemma3ForCausalLM": (decoders.gemma3,),
    "Gemma3ForConditionalGeneration": (decoders.gemma3, vision.gemma3),
    "Idefics3ForConditionalGeneration": (decoders.llama, vision.smolvlm),
    "SmolVLMForConditionalGeneration": (decoders.llama, vision.smolvlm),
    "BertModel": (bert.embedder,),
    "BertForSequenceClassification": (bert.reranker,),
    "XLMRobertaModel": (bert.embedder,),
    "XLMRobertaForSequenceClassification": (bert.reranker,),
}


def check_supported(config: Mapping[str, Any]) -> None:
    """Refuse, from config.json alone, a checkpoint that cannot be imported."""
    _importers(config)


def check(source: Path) -> None:
    """Refuse all else that `convert` would, but for bad values: only the headers of the safetensors are read."""
    _outputs(source, source, None)


def convert(source: Path, out_dir: Path, quantization: str | None, progress: Callable[[int, int], None]) -> list[Path]:
    """Write the checkpoint in `source` as GGUF, and return the model's file and then its projector's, if any.

    `quantization` is one of QUANTIZATIONS, or None for the type that suits the model. Projectors are always F16.
    `progress` hears of the bytes written and the bytes to write; it may raise to stop the work.
    """
    outputs = _outputs(source, out_dir, quantization)
    write(outputs, progress)
    return list(outputs)


def outline(source: Path, out_dir: Path, quantization: str | None) -> list[Path]:
    """Like `convert`, but the files are sparse, and only the headers of the safetensors are read."""
    outputs = _outputs(source, out_dir, quantization)
    for path, output in outputs.items():
        write_hollow(path, output)
    return list(outputs)


def convert_adapter(source: Path, base: Header, target: Path) -> None:
    """Write a PEFT adapter for `base` as GGUF. In `source`, its files have the names that a model's would."""
    write({target: adapters.lora(Checkpoint(source), base)}, lambda done, total: None)


def _outputs(source: Path, out_dir: Path, quantization: str | None) -> dict[Path, LazyGguf]:
    if quantization is not None and quantization.upper() not in QUANTIZATIONS:
        raise InvalidRequestError(f"cannot import as {quantization!r}; choose one of {', '.join(QUANTIZATIONS)}")
    checkpoint = Checkpoint(source)
    outputs = [importer(checkpoint) for importer in _importers(checkpoint.config)]
    checkpoint.check_all_taken()
    if quantization is not None:
        outputs[0].quantization = quantization.upper()
    return dict(zip((out_dir / "model.gguf", out_dir / "projector.gguf"), outputs, strict=False))


def _importers(config: Mapping[str, Any]) -> tuple[Importer, ...]:
    classes = config.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else config.get("model_type", "unnamed"))
    if name not in _IMPORTERS:
        raise InvalidRequestError(
            f"unsupported architecture {name!r}: safetensors can be imported for Llama, Mistral, Qwen2, Qwen3, "
            "Gemma 3, SmolVLM, BERT and XLM-RoBERTa; use a GGUF of this model instead"
        )
    if config.get("quantization_config") or config.get("quantization"):
        raise InvalidRequestError("this checkpoint is already quantized; import the original weights, or use a GGUF")
    return _IMPORTERS[name]
