"""Runs kernels without llama.cpp, on memory that cannot be overrun unnoticed."""

import ctypes
import dataclasses
import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import platformdirs
from llvmlite import ir

from pannier.kernels import instructions, jobs
from pannier.kernels.code import I32, Code, Value
from pannier.kernels.compiling import Compiler

INSTRUCTION_SETS = instructions.of_this_processor()


def emulated(wanted):
    """An x86 instruction set for any processor. Its two intrinsics work only within `emulation`."""
    return dataclasses.replace(wanted, name=f"emulated {wanted.name}", byte_product="dot", lookup="lookup")


def emulation(monkeypatch):
    call = Code.call

    def dot(total, unsigned, signed):
        products = (unsigned.to(I32) & 255) * signed.to(I32)
        return sum((products.pick(range(first, len(products), 4)) for first in range(4)), total)

    def lookup(table, indices):
        entries = (
            indices.equals(each).choose(table.pick(lane & -16 | each for lane in range(len(table))), 0)
            for each in range(16)
        )
        return functools.reduce(Value.__or__, entries)

    def emulate(code, name, result, *arguments):
        """As a function of its own, since thousands of copies would take a minute to compile."""
        module = code.builder.module
        if name in ("dot", "lookup") and name not in module.globals:
            function = ir.Function(module, ir.FunctionType(result, [each.type for each in arguments]), name)
            function.linkage = "internal"
            caller, code.builder = code.builder, ir.IRBuilder(function.append_basic_block())
            code.builder.ret({"dot": dot, "lookup": lookup}[name](*(Value(code, each) for each in function.args)).raw)
            code.builder = caller
        return call(code, name, result, *arguments)

    monkeypatch.setattr(Code, "call", emulate)
    monkeypatch.setattr(Value, "pinned", lambda value: value)


@functools.cache
def compiler():
    return Compiler([platformdirs.user_cache_path("pannier-tests") / "kernels"])


def guarded(array, *, at_start=False):
    """A copy that ends, or else starts, at a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    size = array.nbytes + -array.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in 0, page + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page if at_start else page + size - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Threads:
    """Memory for jobs, full of NaNs at first, and threads that run them as ggml's would."""

    def __init__(self, count, shared_bytes=4 << 20):
        self._kept = [guarded(np.full(size, 255, np.uint8)) for size in (count * jobs.SCRATCH_BYTES, shared_bytes)]
        self.memory = jobs.Memory(count, *(each.ctypes.data for each in self._kept), shared_bytes)

    def run(self, made):
        shape = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
        dispatch, count = shape(compiler().address(jobs.dispatcher, INSTRUCTION_SETS[0])), self.memory.threads
        with ThreadPoolExecutor(count) as pool:
            for job in made:
                list(pool.map(dispatch, [None] * count, range(count), [count] * count, [job.address] * count))
