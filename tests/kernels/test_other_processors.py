"""The instruction sets that this processor may lack: their kernels compile, and are right when emulated."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from pannier.kernels import attention, direct_product, product
from pannier.kernels.arithmetic import arithmetic
from pannier.kernels.compiling import Compiler
from pannier.kernels.instructions import INSTRUCTION_SETS
from pannier.kernels.weights import WEIGHT_TYPES
from tests.kernels.test_attention import KINDS, check, random_sight
from tests.kernels.test_products import assert_product, multiply, random_weights
from tests.support.kernels import emulated, emulation

AVX_512, AVX_VNNI, *_ = INSTRUCTION_SETS

pytestmark = pytest.mark.skipif("x86_64" not in llvm.get_process_triple(), reason="these are x86's")


@pytest.mark.parametrize(("instructions", "processor"), [(AVX_512, "icelake-server"), (AVX_VNNI, "alderlake")])
def test_kernels_compile_for_the_processor(instructions, processor):
    compiler, how = Compiler([]), arithmetic(WEIGHT_TYPES["mxfp4"], instructions)
    compiler._machine = lambda: llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine(processor, opt=3)

    products = product.product(how, False), direct_product.direct_product(how, True)
    for code in *products, attention.attention(KINDS[0], instructions):
        assert compiler._compile(code, []).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["q4_K", "q8_0", "mxfp4"])
def test_products_of_avx_512(name, monkeypatch):
    emulation(monkeypatch)
    rng, how = np.random.default_rng(0), arithmetic(WEIGHT_TYPES[name], emulated(AVX_512))
    raw, weights = random_weights(rng, how.weights, (1, 80, 768))
    for tokens, packed in (3, False), (2, True), (17, False):
        inputs = rng.standard_normal((tokens, 1, 768), np.float32)
        assert_product(multiply(how, raw, inputs, packed=packed), how, weights[None], inputs)


def test_attention_of_avx_512(monkeypatch):
    emulation(monkeypatch)
    rng = np.random.default_rng(0)
    for tokens in 1, 13:
        check(rng, emulated(AVX_512), KINDS[0], *random_sight(rng, 2, tokens, 900), kv_heads=2, group=3, threads=2)
