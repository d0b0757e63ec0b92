"""Reading the graphs that llama.cpp hands to the CPU, and running others in their place. Needs the graph hooks."""

import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import devices
from pannier.engine.llama.library import Pointer, callback, ffi, lib

Tensor = Pointer
Graph = Pointer
Choose = Callable[[Graph, int], Graph]  # given llama.cpp's graph and the number of threads

# The rewrites were measured on these processors. ARM's would also sum products of F16 in F16, which is too coarse.
REWRITES_APPLY = platform.machine() in ("x86_64", "AMD64")
F32, F16, I32 = (ffi.integer_const(f"GGML_TYPE_{name}") for name in ("F32", "F16", "I32"))
COMPUTED = ffi.integer_const("GGML_TENSOR_FLAG_COMPUTE")  # a node without it is skipped
_ALIGNMENT = 64  # products take a third longer when rows straddle cache lines
_CONTEXT_TENSORS = 256


def contents(tensor: Tensor, kind: DTypeLike) -> NDArray[Any]:
    """A contiguous tensor's own memory, with numpy's order of axes."""
    memory = ffi.buffer(ffi.cast("char *", tensor.data), tensor.nb[3] * tensor.ne[3])
    return np.frombuffer(memory, kind).reshape(list(tensor.ne)[::-1])


def nodes_of(graph: Graph) -> list[Tensor]:
    return list(ffi.unpack(graph.nodes, graph.n_nodes)) if graph.n_nodes else []


def with_nodes(original: Graph | None, nodes: Sequence[Tensor]) -> Graph:
    """A copy with other nodes. It keeps the counts of uses, by which the CPU fuses operations."""
    graph = ffi.new("struct ggml_cgraph *", original and original[0])
    graph.nodes = array = ffi.new("tensor_p[]", nodes)
    graph.n_nodes = len(nodes)
    return ffi.gc(graph, lambda _: array)  # which keeps the array for as long as the graph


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
        self._contexts: list[Pointer] = []
        self._room = 0
        self._tensors: dict[object, Tensor] = {}  # the same description gets the same tensor

    def tensor(self, kind: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> Tensor:
        """Contiguous, unless strides are given, in bytes. Both start at the innermost axis."""
        key = kind, address, shape, strides
        if key not in self._tensors:
            strides = strides and (*strides, *[strides[-1] * shape[-1]] * 3)[:4]
            made = lib.ggml_new_tensor_4d(self.context(), kind, *(*shape, 1, 1, 1)[:4])
            self._tensors[key] = _placed(made, address, strides)
        return self._tensors[key]

    def node(self, operation: str, address: int, *arguments: Tensor | float, strides: tuple[int, ...] = ()) -> Tensor:
        """An operation whose result goes to this address."""
        key = operation, address, arguments, strides
        if key not in self._tensors:
            made = getattr(lib, f"ggml_{operation}")(self.context(), *arguments)
            self._tensors[key] = _placed(made, address, strides)
        return self._tensors[key]

    def context(self) -> Pointer:
        """One with room for another tensor."""
        if not self._room:
            context = lib.ggml_init((_CONTEXT_TENSORS * lib.ggml_tensor_overhead(), ffi.NULL, True))
            self._contexts.append(ffi.gc(context, lib.ggml_free))
            self._room = _CONTEXT_TENSORS
        self._room -= 1
        return self._contexts[-1]


def _placed(tensor: Tensor, address: int, strides: tuple[int, ...]) -> Tensor:
    tensor.data, tensor.flags = address, COMPUTED
    if strides:
        tensor.nb = strides
    return tensor


def new_backend(threads: int) -> Pointer:
    backend = lib.ggml_backend_dev_init(devices.cpu(), ffi.NULL)
    devices.procedure("CPU", "ggml_backend_set_n_threads")(backend, threads)
    return backend


class Hook:
    """Lets a function choose the graph that a CPU backend runs. With no backend attached, it does nothing."""

    def __init__(self) -> None:
        self._table: Pointer | None = None
        self._error: BaseException | None = None

    def attach(self, backend: Pointer) -> None:
        self._table = backend.iface
        self._compute = backend.iface.graph_compute
        self._callback = ffi.callback(ffi.typeof(self._compute), self._run, lib.GGML_STATUS_FAILED, self._failed)

    @contextmanager
    def using(self, choose: Choose, threads: int) -> Iterator[None]:
        """Outside this block, steps do not pass through Python."""
        if self._table is None:
            yield
            return
        self._choose, self._threads = choose, threads
        self._table.graph_compute = self._callback
        try:
            yield
        finally:
            self._table.graph_compute = self._compute
            error, self._error = self._error, None
            if error:
                raise error

    def _run(self, backend: Pointer, graph: Graph) -> int:
        return int(self._compute(backend, self._choose(graph, self._threads)))

    def _failed(self, _kind: object, error: BaseException, _traceback: object) -> None:
        self._error = error


@contextmanager
def hook_on_new_backend(*, wanted: bool) -> Iterator[Hook]:
    """A hook on the first CPU backend that llama.cpp makes meanwhile, which it hands out in no other way."""
    hook = Hook()
    if not (wanted and REWRITES_APPLY and capabilities.has(Capability.GRAPH_HOOKS)):
        yield hook
        return
    table = devices.cpu().iface
    original = table.init_backend

    def make(device: Pointer, parameters: Pointer) -> Pointer:
        table.init_backend = original
        hook.attach(backend := original(device, parameters))
        return backend

    _kept = callback(table, "init_backend", make)
    try:
        yield hook
    finally:
        table.init_backend = original
