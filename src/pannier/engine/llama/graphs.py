"""Reading the graphs that llama.cpp hands to the CPU, and running others in their place."""

import ctypes
import functools
import platform
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pannier.engine.llama import ggml

# The rewrites were measured on these processors. ARM's would also sum products of F16 in F16, which is too coarse.
REWRITES_APPLY = platform.machine() == "x86_64"
F32, F16, I32 = (ggml.type_named(name) for name in ("f32", "f16", "i32"))
COMPUTED = 16  # the flag without which a node is skipped
_ALIGNMENT = 64  # products take a third longer when rows straddle cache lines
_CONTEXT_TENSORS = 256
_FAILED = -1
_COMPUTE_SLOT = 12
_NewBackend = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
_Compute = CFUNCTYPE(c_int, c_void_p, c_void_p)


class Graph(ctypes.Structure):
    _fields_ = [
        ("size", c_int),
        ("node_count", c_int),
        ("leaf_count", c_int),
        ("nodes", POINTER(c_void_p)),
        ("bookkeeping", c_void_p * 7),
        ("order", c_int),
        ("uid", c_uint64),  # new whenever llama.cpp builds a graph, rather than running the last one again
    ]


class _ContextParams(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def _base(name: str, *arguments: Any) -> Any:
    return ggml.function("ggml-base", f"ggml_{name}", c_void_p, *arguments)


_new_context, _free_context = _base("init", _ContextParams), _base("free", c_void_p)
_new_tensor = _base("new_tensor_4d", c_void_p, c_int, *[c_int64] * 4)
_OPERATIONS = {name: _base(name, c_void_p, c_void_p, c_void_p) for name in ("cpy", "get_rows", "mul_mat")}
_OPERATIONS["scale"] = _base("scale", c_void_p, c_void_p, c_float)
_OPERATIONS["set_rows"] = _base("set_rows", *[c_void_p] * 4)
_OPERATIONS["soft_max_ext"] = _base("soft_max_ext", c_void_p, c_void_p, c_void_p, c_float, c_float)
_TENSOR_BYTES = _base("tensor_overhead")()
_procedure = _base("backend_reg_get_proc_address", c_void_p, c_char_p)
compute = ggml.function("ggml-base", "ggml_backend_graph_compute", c_int, c_void_p, c_void_p)


def contents(tensor: ggml.Tensor, kind: DTypeLike) -> NDArray[Any]:
    """A contiguous tensor's own memory, with numpy's order of axes."""
    memory = (ctypes.c_char * (tensor.nb[3] * tensor.ne[3])).from_address(tensor.data)
    return np.frombuffer(memory, kind).reshape(tensor.ne[::-1])


class Workspace:
    """Memory for what a rewritten graph computes on the way. Only as much of it as is used is ever committed."""

    def __init__(self, size: int) -> None:
        self._size = size

    @functools.cached_property
    def _memory(self) -> NDArray[np.uint8]:
        return np.zeros(self._size + _ALIGNMENT, np.uint8)

    def divide(self, *sizes: int) -> list[int]:
        """The addresses of parts of these sizes, or none if they do not fit."""
        offsets = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        start = self._memory.ctypes.data + -self._memory.ctypes.data % _ALIGNMENT
        return [start + offset for offset in offsets[:-1]] if offsets[-1] <= self._size else []


class Builder:
    """Makes tensors over memory that the caller owns. They last as long as the builder."""

    def __init__(self) -> None:
        self._contexts: list[int] = []
        self._room = 0
        self._tensors: dict[object, int] = {}  # the same description gets the same tensor
        weakref.finalize(self, _free_all, self._contexts)

    def tensor(self, kind: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> int:
        """Contiguous, unless strides are given, in bytes. Both start at the innermost axis."""
        key = kind, address, shape, strides
        if key not in self._tensors:
            strides = strides and (*strides, *[strides[-1] * shape[-1]] * 3)[:4]
            self._tensors[key] = _placed(_new_tensor(self.context(), kind, *(*shape, 1, 1, 1)[:4]), address, strides)
        return self._tensors[key]

    def node(self, operation: str, result_address: int, *arguments: float, strides: tuple[int, ...] = ()) -> int:
        key = operation, result_address, arguments, strides
        if key not in self._tensors:
            self._tensors[key] = _placed(_OPERATIONS[operation](self.context(), *arguments), result_address, strides)
        return self._tensors[key]

    def context(self) -> int:
        """One with room for another tensor."""
        if not self._room:
            self._contexts.append(_new_context(_ContextParams(_CONTEXT_TENSORS * _TENSOR_BYTES, None, True)))
            self._room = _CONTEXT_TENSORS
        self._room -= 1
        return self._contexts[-1]


def _free_all(contexts: list[int]) -> None:
    for context in contexts:
        _free_context(context)


def _placed(pointer: int, address: int, strides: tuple[int, ...]) -> int:
    tensor = ggml.Tensor.from_address(pointer)
    tensor.data, tensor.flags = address, COMPUTED
    if strides:
        tensor.nb[:] = strides
    return pointer


def with_nodes(original: Graph, nodes: Sequence[int]) -> Graph:
    """A copy with other nodes. It keeps the counts of uses, by which the CPU fuses operations."""
    graph = Graph.from_buffer_copy(original)
    graph.node_count, graph.nodes = len(nodes), (c_void_p * len(nodes))(*nodes)
    return graph


def new_backend(threads: int) -> int:
    device = ggml.device_by_type(ggml.CPU)
    backend: int = ggml.new_backend(device, None)
    set_threads = _procedure(ggml.Device.from_address(device).reg, b"ggml_backend_set_n_threads")
    CFUNCTYPE(None, c_void_p, c_int)(set_threads)(backend, threads)
    return backend


@contextmanager
def new_backends() -> Iterator[list[int]]:
    """Collect the CPU backends that llama.cpp makes meanwhile, which it hands out in no other way."""
    device, backends = ggml.Device.from_address(ggml.device_by_type(ggml.CPU)), []
    original = device.init_backend

    def make(*arguments: int) -> int:
        backends.append(_NewBackend(original)(*arguments))
        return int(backends[-1])

    callback = _NewBackend(make)
    device.init_backend = ctypes.cast(callback, c_void_p).value
    try:
        yield backends
    finally:
        device.init_backend = original


class Detour:
    """Lets a function choose the graph that a CPU backend runs, given the one that it was asked to run."""

    def __init__(self, backend: int) -> None:
        self._slots = ggml.Backend.from_address(backend).interface
        self._direct = self._slots[_COMPUTE_SLOT]
        self._compute = _Compute(self._direct)
        self._callback = _Compute(self._run)
        self._error: BaseException | None = None

    @contextmanager
    def taken(self, choose: Callable[[Graph, int], Graph], threads: int) -> Iterator[None]:
        """Outside this block, steps do not pass through Python."""
        self._choose, self._threads = choose, threads
        self._slots[_COMPUTE_SLOT] = ctypes.cast(self._callback, c_void_p).value
        try:
            yield
        finally:
            self._slots[_COMPUTE_SLOT] = self._direct
            error, self._error = self._error, None
            if error:
                raise error

    def _run(self, backend: int, graph: int) -> int:
        try:
            chosen = self._choose(Graph.from_address(graph), self._threads)
        except BaseException as error:  # ctypes would print it and report success
            self._error = error
            return _FAILED
        return int(self._compute(backend, ctypes.addressof(chosen)))
