"""Quantises a GGUF with llama.cpp, in a process of its own: a bad file can abort it."""

import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from pannier import llama_build
from pannier.devices.environment import PROCESS_ENVIRONMENT
from pannier.errors import InvalidRequestError, PannierError
from pannier.store import disk
from pannier.store.ggml import FILE_TYPES
from pannier.store.header import Header
from pannier.store.progress import Progress, Report

UNQUANTIZED = ("F32", "F16", "BF16")
# With a generous count of bits per weight, to check the disk. The smaller types need an importance matrix.
_BITS = {
    "F32": 32, "F16": 16, "BF16": 16, "Q8_0": 9, "Q6_K": 8, "Q5_K_M": 7, "Q5_K_S": 7, "Q5_1": 7, "Q5_0": 7, "Q4_K_M": 6,
    "Q4_K_S": 6, "Q4_1": 6, "Q4_0": 6, "Q3_K_L": 5, "Q3_K_M": 5, "Q3_K_S": 5, "Q2_K": 4,
}  # fmt: skip
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}
_TENSOR_LINE = re.compile(r"\[\s*(\d+)/\s*\d+\]")


def quantization_named(text: str) -> str:
    name = _ALIASES.get(text.upper(), text.upper())
    if name not in _BITS:
        raise InvalidRequestError(f"unsupported quantization type {text[:40]!r}; use one of {', '.join(_BITS)}")
    return name


def ensure_engine(report: Report) -> None:
    """A server that was started only to pull or create a model may have none."""
    if llama_build.has_engine():
        return
    report(step := Progress("installing llama.cpp, which quantizes the model; this happens once"))
    command, pipe = [sys.executable, "-P", "-m", "pannier.installer"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as child:
        assert child.stdout
        for line in child.stdout:
            step = msgspec.json.decode(line, type=Progress)
            report(Progress(step.status.partition("\n")[0]))
        child.wait()  # before the pipe closes, which would tell it to give up
    if child.returncode:
        raise PannierError(f"quantizing needs an engine, and none could be installed: {step.status}")


def quantize(source: Path, header: Header, target: Path, name: str, progress: Callable[[int, int], None]) -> None:
    if header.file_type not in UNQUANTIZED:
        raise InvalidRequestError(
            f"quantizing needs an F32, F16 or BF16 model, but this one is {header.file_type}; start from its original"
        )
    disk.require_space(target.parent, header.parameter_count * _BITS[name] // 8)
    number = next(number for number, known in FILE_TYPES.items() if known == name)
    command = [sys.executable, "-P", "-m", "pannier.engine.programs.quantize", str(source), str(target), str(number)]
    total, tail = sum(tensor.size for tensor in header.tensors), deque[str](maxlen=20)
    env = PROCESS_ENVIRONMENT | os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace", env=env) as child:
        assert child.stderr
        for line in child.stderr:
            tail.append(line.strip())
            if match := _TENSOR_LINE.match(line):
                progress(total * (int(match[1]) - 1) // len(header.tensors), total)
        child.wait()  # before the pipe closes, which would tell it to give up
    if child.returncode:
        cause = next((line for line in reversed(tail) if "failed" in line), f"it ended with status {child.returncode}")
        raise PannierError(f"llama.cpp could not quantize this model to {name}: {cause[:300]}")
    progress(total, total)
