"""Runs kernels without llama.cpp, on memory that cannot be overrun unnoticed."""

import ctypes
import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import platformdirs

from pannier.kernels import instructions, jobs
from pannier.kernels.compiling import Compiler

INSTRUCTION_SETS = instructions.of_this_processor()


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
