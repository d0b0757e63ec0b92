"""Reading the graphs that llama.cpp hands to the CPU, and running others in their place. Needs the graph hooks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pannier.engine.llama import devices
from pannier.engine.llama.library import Pointer, ffi, lib, replaced
from pannier.engine.llama.names import operation_named

Tensor = Pointer
Graph = Pointer

F32, F16, I32 = (ffi.integer_const(f"GGML_TYPE_{name}") for name in ("F32", "F16", "I32"))
COMPUTED = ffi.integer_const("GGML_TENSOR_FLAG_COMPUTE")  # a node without it is skipped
_VIEWS = "NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"
_CONTEXT_TENSORS = 256
_ALL_THREADS = -1


def contents(tensor: Tensor, kind: DTypeLike) -> NDArray[Any]:
    """A tensor's own memory, with numpy's order of axes."""
    memory = ffi.buffer(ffi.cast("char *", tensor.data), lib.ggml_nbytes(tensor))
    return np.ndarray(list(tensor.ne)[::-1], kind, memory, strides=list(tensor.nb)[::-1])


def nodes_of(graph: Graph) -> list[Tensor]:
    return list(ffi.unpack(graph.nodes, graph.n_nodes)) if graph.n_nodes else []


class Work:
    """The nodes of a graph that compute something. They are read in bulk, as they are at many steps.

    That leaves out views, and empty nodes, as at the end of a part of a prompt that has no outputs.
    """

    def __init__(self, graph: Graph) -> None:
        addresses = np.frombuffer(ffi.buffer(graph.nodes, 8 * graph.n_nodes), np.int64)
        nodes = _words(addresses, _offset("name") // 8)
        operations, flags = (nodes.view(np.int32)[:, _offset(field) // 4] for field in ("op", "flags"))
        is_view = np.logical_or.reduce([operations == operation_named(name) for name in _VIEWS])
        works = ~is_view & (flags & COMPUTED != 0) & nodes[:, _offset("ne") // 8 : _offset("nb") // 8].all(axis=1)
        self._addresses, self._nodes = addresses[works], nodes[works]

    def nodes(self) -> list[Tensor]:
        return [ffi.cast("tensor_p", address) for address in self._addresses.tolist()]

    def description(self) -> bytes:
        """All that they and their sources say, but for names."""
        sources = self._nodes[:, _offset("src") // 8 : _offset("view_src") // 8]
        sources = sources[sources != 0]
        shapes, places = _words(sources, _offset("op") // 8 + 1), _words(sources + _offset("data"), 1)
        return b"".join([each.data for each in (self._addresses, self._nodes, shapes, places)])


def form(node: Tensor, *sources: Tensor) -> bytes:
    """A node's operation, and the types, shapes and strides of it and these sources."""
    return b"".join([ffi.buffer(node, _offset("flags")), *[ffi.buffer(each, _offset("op")) for each in sources]])


@functools.cache
def _offset(field: str) -> int:
    return int(ffi.offsetof("struct ggml_tensor", field))


def _words(addresses: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """So many from each address on. Nothing in between is touched."""
    if not len(addresses):
        return np.empty((0, count), np.int64)
    offsets = addresses - (lowest := int(addresses.min()))
    memory = ffi.buffer(ffi.cast("char *", lowest), (highest := int(offsets.max())) + 8 * count)
    return np.ndarray((highest // 8 + 1, count), np.int64, memory, strides=(8, 8))[offsets // 8]


def with_nodes(original: Graph | None, nodes: Sequence[Tensor]) -> Graph:
    """A copy with other nodes. It keeps the counts of uses, by which the CPU fuses operations."""
    graph = ffi.new("struct ggml_cgraph *", original and original[0])
    graph.nodes = array = ffi.new("tensor_p[]", nodes)
    graph.n_nodes = len(nodes)
    return ffi.gc(graph, lambda _: array)  # which keeps the array for as long as the graph


class Builder:
    """Makes tensors over memory that the caller owns. They last as long as the builder."""

    def __init__(self) -> None:
        self._contexts: list[Pointer] = []
        self._room = 0

    def tensor(self, kind: int, address: int, shape: tuple[int, ...]) -> Tensor:
        """Contiguous. The shape starts at the innermost axis."""
        return _placed(lib.ggml_new_tensor_4d(self.context(), kind, *(*shape, 1, 1, 1)[:4]), address)

    def node(self, operation: str, address: int, *arguments: Tensor | float) -> Tensor:
        """An operation whose result goes to this address."""
        return _placed(getattr(lib, f"ggml_{operation}")(self.context(), *arguments), address)

    def call(self, function: int, argument: int) -> Tensor:
        """A node at which every thread calls a native function."""
        call = ffi.cast("ggml_custom_op_t", function), _ALL_THREADS, ffi.cast("void *", argument)
        return self.node("custom_4d", 0, F32, 1, 1, 1, 1, ffi.NULL, 0, *call)

    def context(self) -> Pointer:
        """One with room for another tensor."""
        if not self._room:
            context = lib.ggml_init((_CONTEXT_TENSORS * lib.ggml_tensor_overhead(), ffi.NULL, True))
            self._contexts.append(ffi.gc(context, lib.ggml_free))
            self._room = _CONTEXT_TENSORS
        self._room -= 1
        return self._contexts[-1]


def _placed(tensor: Tensor, address: int) -> Tensor:
    tensor.data, tensor.flags = address, COMPUTED
    return tensor


def new_backend(threads: int) -> Pointer:
    backend = lib.ggml_backend_dev_init(devices.cpu(), ffi.NULL)
    devices.procedure("CPU", "ggml_backend_set_n_threads")(backend, threads)
    return backend


def hook(backend: Pointer, choose: Callable[[Graph], Graph]) -> object:
    """Let a function choose each graph that a backend runs. The caller keeps the result for as long as the backend."""
    compute = backend.iface.graph_compute
    backend.iface.graph_compute = kept = ffi.callback(
        ffi.typeof(compute), lambda backend, graph: compute(backend, choose(graph)), lib.GGML_STATUS_FAILED
    )
    return kept


@contextmanager
def at_next_backend(act: Callable[[Pointer], None]) -> Iterator[None]:
    """Show a function the first CPU backend that llama.cpp makes meanwhile, which it hands out in no other way."""
    table = devices.cpu().iface
    original = table.init_backend

    def make(device: Pointer, parameters: Pointer) -> Pointer:
        table.init_backend = original
        act(backend := original(device, parameters))
        return backend

    with replaced(table, "init_backend", make):
        yield
