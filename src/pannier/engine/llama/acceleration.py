"""Using Pannier's kernels on the CPU, wherever they have won against ggml's on this machine."""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from pannier import remembering
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import contests, devices, graphs
from pannier.engine.llama.graphs import Graph
from pannier.engine.llama.library import Pointer, lib, replaced, text
from pannier.engine.llama.names import type_name
from pannier.engine.llama.packing import PackedWeights
from pannier.engine.llama.rewrite import Subject
from pannier.engine.llama.rewriter import Rewriter
from pannier.kernels import instructions
from pannier.kernels.compiling import Compiler, digest
from pannier.kernels.weights import WEIGHT_TYPES, WeightType
from pannier.planner.plan import MIB, Placement, worker_of
from pannier.settings import Settings

LEAST_WORKSPACE_BYTES = 4 * MIB  # in place of the buffer in which ggml would round the inputs
_WINNING_SPEED_UP = 1.05

_one_contest = threading.Lock()


@functools.cache
def compiler() -> Compiler:
    return Compiler([folder / "kernels" for folder in capabilities.folders()])


def is_on() -> bool:
    return bool(
        Settings.from_env().kernels and instructions.of_this_processor() and capabilities.has(Capability.GRAPH_HOOKS)
    )


@functools.cache
def wins(subject: Subject, few: bool, buffer_type: Pointer | None = None, packed: bool = False) -> bool:
    """Against ggml's kernel. It is timed once, as `contests.speed_up` says."""
    buffer_name = buffer_type and text(lib.ggml_backend_buft_name(buffer_type))
    name = digest(subject, few, buffer_name, packed, capabilities.of_current_build().key)
    paths = [folder / f"speed-up-{name}.txt" for folder in compiler().folders]
    with _one_contest:
        for path in paths:
            with suppress(OSError, ValueError):
                return float(path.read_bytes()) > _WINNING_SPEED_UP
        speed_up = contests.speed_up(compiler(), subject, few, buffer_type, packed)
        remembering.save_in_one(paths, str(speed_up).encode())
    return speed_up > _WINNING_SPEED_UP


def packed_weights(placement: Placement) -> PackedWeights | None:
    """None beside a card, which borrows the host's weights for large batches, as the file has them."""
    if not (is_on() and all(worker_of(device_id) for device_id, _ in placement.layers)):
        return None
    return PackedWeights(compiler(), _is_worth_packing)


def _is_worth_packing(kind: WeightType) -> bool:
    """A batch that is left to ggml would bring the file's pages back."""
    return all(wins(kind, few, None, packed) for packed in (False, True) for few in (True, False))


class Acceleration:
    """The kernels of one CPU backend, which it must outlive."""

    def __init__(self, threads: int, workspace_bytes: int = 0, packed: PackedWeights | None = None) -> None:
        self.threads = threads
        self._packed, self._packed_count = packed, 0
        self._workspace_bytes = max(LEAST_WORKSPACE_BYTES, workspace_bytes)

    def of_next_backend(self) -> AbstractContextManager[None]:
        return graphs.at_next_backend(self._attach) if is_on() else nullcontext()

    def _attach(self, backend: Pointer) -> None:
        self._rewriter = Rewriter(compiler(), wins, self._workspace_bytes, self._packed.find if self._packed else None)
        self._hook = graphs.hook(backend, self._choose)

    def _choose(self, graph: Graph) -> Graph:
        if self._packed and self._packed.count != self._packed_count:
            self._packed_count = self._packed.count
            self._rewriter.forget()
        return self._rewriter.choose(graph, self.threads)


@contextmanager
def without_needless_repacking() -> Iterator[None]:
    """Let weights that are loaded meanwhile stay as the file has them, if the kernels beat ggml's repacked ones.

    llama.cpp asks the CPU which kinds of buffer can hold each weight, and begins with those that repack.
    """
    if not is_on():
        yield
        return
    table = devices.cpu().iface
    original = table.supports_op

    def supports(device: Pointer, node: Pointer) -> bool:
        if not original(device, node):
            return False
        weights = node.src[0]
        if not (weights and weights.buffer) or lib.ggml_backend_buffer_is_host(weights.buffer):
            return True
        kind = WEIGHT_TYPES.get(type_name(weights.type))
        repacking = lib.ggml_backend_buffer_get_type(weights.buffer)
        return not (kind and all(wins(kind, few, repacking) for few in (True, False)))

    with replaced(table, "supports_op", supports):
        yield
