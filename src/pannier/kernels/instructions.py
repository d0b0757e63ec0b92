"""The instruction sets that kernels are compiled for."""

import functools
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding as llvm
import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class InstructionSet:
    name: str
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # of 32 bits, in a vector
    # What it makes of four pairs of bytes: two sums of 16 bits, or one of 32. Only ARM takes signed weights.
    byte_sums: Literal["pairs", "unsigned", "signed"]
    byte_product: str  # the intrinsic that does so
    lookup: str  # the intrinsic that looks bytes up in a table of sixteen
    register: str  # the letter for a vector register in inline assembly
    groups: int  # vectors of rows that a product works on at a time
    sums: int  # vectors that a matrix product can keep in registers


_AVX2 = ("avx2", "fma", "f16c")
_SHUFFLE = "llvm.x86.avx2.pshuf.b"

# The best first.
INSTRUCTION_SETS = (
    InstructionSet(
        "AVX-512 VNNI",
        (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
        16,
        "unsigned",
        "llvm.x86.avx512.vpdpbusd.512",
        "llvm.x86.avx512.pshuf.b.512",
        "v",
        2,
        24,
    ),
    InstructionSet(
        "AVX-VNNI", (*_AVX2, "avxvnni"), 8, "unsigned", "llvm.x86.avx512.vpdpbusd.256", _SHUFFLE, "x", 2, 12
    ),
    InstructionSet("AVX2", _AVX2, 8, "pairs", "llvm.x86.avx2.pmadd.ub.sw", _SHUFFLE, "x", 2, 12),
    InstructionSet(
        "ARM dot products",
        ("neon", "dotprod"),
        4,
        "signed",
        "llvm.aarch64.neon.sdot.v4i32.v16i8",
        "llvm.aarch64.neon.tbl1.v16i8",
        "w",
        4,
        24,
    ),
)


@functools.cache
def features() -> dict[str, bool]:
    """This processor's. On ARM, LLVM reports only a few, so numpy is asked as well."""
    simd = np.show_config("dicts")["SIMD Extensions"]
    has_dot_products = "ASIMDDP" in (*simd.get("baseline", ()), *simd.get("found", ()))
    return dict(llvm.get_host_cpu_features()) | ({"neon": True, "dotprod": True} if has_dot_products else {})


@functools.cache
def of_this_processor() -> list[InstructionSet]:
    """The best first."""
    return [each for each in INSTRUCTION_SETS if all(map(features().get, each.features))]
