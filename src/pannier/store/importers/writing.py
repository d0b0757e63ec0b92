"""The one path from tensors to GGUF files. It holds a block of rows at a time, whatever the model's size."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pannier.errors import InvalidRequestError
from pannier.store.importers.checkpoint import Tensor

QUANTIZATIONS = ("Q8_0", "F16", "BF16", "F32")

_BLOCK_VALUES = 1 << 18
# llama.cpp adds these to activations or hands them to kernels that want float32.
_KEPT_EXACT = ("position_embd", "token_types", "patch_embd", "cls.")


@dataclass(slots=True)
class LazyGguf:
    """A GGUF file whose tensors have not been read yet."""

    architecture: str
    quantization: str
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def describe(self, parameters: Mapping[str, Any]) -> None:
        """Add metadata under the architecture's name."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in parameters.items()}


def write(outputs: Mapping[Path, LazyGguf], progress: Callable[[int, int], None]) -> None:
    """Write every file or, on any failure, none."""
    total = sum(_size(name, output) for output in outputs.values() for name in output.tensors)
    done = 0
    try:
        for path, output in outputs.items():
            _write_header(path, output)
            with path.open("ab") as file:
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                for name in output.tensors:
                    for block in _encode(name, output):
                        done += file.write(block)
                        progress(done, total)
                    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
    except BaseException:
        for path in outputs:
            path.unlink(missing_ok=True)
        raise


def write_hollow(path: Path, output: LazyGguf) -> None:
    """Write a sparse file with the true header, and read no weights."""
    _write_header(path, output)
    sizes = [path.stat().st_size, *(_size(name, output) for name in output.tensors)]
    os.truncate(path, sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes))


def _type(name: str, output: LazyGguf) -> Type:
    shape, wanted = output.tensors[name].shape, Type[output.quantization]
    if len(shape) != 2 or any(part in name for part in _KEPT_EXACT):
        return Type.F32
    block_values, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block_values else wanted


def _size(name: str, output: LazyGguf) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(output.tensors[name].shape, _type(name, output)))


def _write_header(path: Path, output: LazyGguf) -> None:
    file_type = gguf.LlamaFileType["ALL_F32" if output.quantization == "F32" else f"MOSTLY_{output.quantization}"]
    with closing(gguf.GGUFWriter(path, output.architecture)) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in output.metadata.items():
            kind = gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind)
        for name, tensor in output.tensors.items():
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), _size(name, output), _type(name, output))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _encode(name: str, output: LazyGguf) -> Iterator[bytes]:
    tensor, kind = output.tensors[name], _type(name, output)
    step = tensor.row_group * max(1, _BLOCK_VALUES // (tensor.row_group * math.prod(tensor.shape[1:])))
    for start in range(0, tensor.shape[0], step):
        rows = tensor.rows(start, min(start + step, tensor.shape[0]))
        if not np.isfinite(rows).all():
            raise InvalidRequestError(f"the weights for {name} hold NaN or infinity; the checkpoint is damaged")
        if kind in (Type.F16, Type.Q8_0) and (largest := np.abs(rows).max()) > np.finfo(np.float16).max:
            raise InvalidRequestError(f"the weights for {name} reach {largest:g}, too large for {kind.name}; use BF16")
        yield gguf.quantize(rows, kind).tobytes()
