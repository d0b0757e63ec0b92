"""A check for each capability. Each compares what Pannier reads or writes privately with what must result."""

from contextlib import closing

from pannier.engine.llama import acceleration, cpp, devices, graphs, loading, log
from pannier.engine.llama.context import Context
from pannier.engine.llama.graphs import F32, Builder, Graph
from pannier.engine.llama.library import ffi, lib, text
from pannier.engine.llama.rewriter import Rewriter
from pannier.engine.llama.self_test import toys
from pannier.engine.llama.self_test.toys import SHAPE, TOKENS, Toys, require
from pannier.engine.llama.stand_ins import StandIn
from pannier.engine.llama.worker import CpuOffer
from pannier.kernels import instructions
from pannier.planner.plan import HOST, MIB, Placement


def check_graph_hooks(made: Toys) -> None:
    _check_device_and_backend()
    builder = Builder()
    graph = lib.ggml_new_graph_custom(builder.context(), 7, False)
    ends_at_its_nodes = graph.nodes == ffi.cast("tensor_p *", graph + 1)
    require((graph.size, graph.n_nodes) == (7, 0) and ends_at_its_nodes, "ggml_cgraph has other fields")
    same_size = lib.ggml_tensor_overhead() - ffi.sizeof("struct ggml_tensor") == 32  # the rest is its header
    tensor = lib.ggml_new_tensor_4d(builder.context(), F32, 2, 3, 5, 7)
    same_name = lib.ggml_get_name(tensor) == tensor.name
    require(same_size and same_name and list(tensor.nb) == [4, 8, 24, 120], "ggml_tensor has other fields")
    if instructions.of_this_processor():
        _check_kernels(made)


def _check_kernels(made: Toys) -> None:
    """A prefill and small batches, on new graphs and reused ones, whether or not the kernels win here."""
    rewriter = Rewriter(acceleration.compiler(), lambda *_: True, acceleration.LEAST_WORKSPACE_BYTES)
    replaced, hooks, start = set[str](), [], 0

    def watch(graph: Graph) -> Graph:
        chosen = rewriter.choose(graph, 2)
        replaced.update(text(lib.ggml_op_desc(node)) for node in {*graphs.nodes_of(graph)} - {*graphs.nodes_of(chosen)})
        return chosen

    with (
        closing(loading.load_model(made.llama(), Placement())) as model,
        graphs.at_next_backend(lambda backend: hooks.append(graphs.hook(backend, watch))),
        closing(Context(model, SHAPE, threads=2, adapters=(), workspace_bytes=0)) as context,
    ):
        for count in 192, 8, 8, 12:
            logits = context.logits([(TOKENS[start : start + count], start, 0, 8)])
            start += count
            toys.require_logits(logits, start, "a rewritten graph gives wrong logits")
    require(replaced >= {"MUL_MAT", "FLASH_ATTN_EXT", "RMS_NORM"}, "its graphs lack the nodes that are rewritten")


def check_memory_breakdown(made: Toys) -> None:
    weights = sum(each.nbytes for each in toys.weights().values())
    for dry in True, False:  # mapped weights have a row of their own
        with (
            closing(loading.load_model(made.llama(), Placement(), dry=dry)) as model,
            closing(Context(model, SHAPE, threads=1, adapters=(), workspace_bytes=0)) as context,
        ):
            found = loading.allocated(context.pointer)[HOST]
        right = found[:2] == (weights, toys.CACHE_BYTES) and MIB / 10 < found[2] < 64 * MIB
        require(right, f"it gives {found} bytes for {weights} of weights and {toys.CACHE_BYTES} of cache")


def check_stand_ins(made: Toys) -> None:
    _check_device_and_backend()
    stand_in, builder = StandIn("stand-in", local=True), Builder()
    device, host = stand_in.device, lib.ggml_backend_cpu_buffer_type()
    memory = lib.ggml_backend_dev_buffer_type(device)
    few, many = (builder.tensor(F32, 0, (8, rows)) for rows in (1, 64))
    with stand_in.itemised() as tensors:
        lib.ggml_backend_buft_get_alloc_size(memory, many)
    answers = {
        "name": text(lib.ggml_backend_dev_name(device)) == devices.buffer_name("stand-in") == "stand-in",
        "type": lib.ggml_backend_dev_type(device) == lib.GGML_BACKEND_DEVICE_TYPE_GPU,
        "properties": devices.properties(device).description == "stand-in",
        "owner": lib.ggml_backend_buft_get_device(memory) == device and not lib.ggml_backend_buft_is_host(memory),
        "host buffers": lib.ggml_backend_dev_host_buffer_type(device) == host,
        "buffers": [lib.ggml_backend_dev_supports_buft(device, each) for each in (memory, host)] == [True, False],
        "offloading": [lib.ggml_backend_dev_offload_op(device, each) for each in (few, many)] == [False, True],
        "sizes": tensors == [("", 4 * 8 * 64)],
    }
    wrong = [name for name, right in answers.items() if not right]
    require(not wrong, f"a stand-in is misread: {', '.join(wrong)}")
    with closing(loading.load_model(made.llama(), Placement((("stand-in", 2),)), dry=True)) as model:
        loading.free_context(loading.new_context(model, SHAPE, threads=1))


def check_projector_usage(made: Toys) -> None:
    """Both kinds, since one has a limit on an image's tokens and the other is not causal."""
    for kind, expected in ("qwen2vl_merger", (49, False)), ("gemma3", (-1, True)):
        path, weights = made.projector(kind)
        with log.capture():
            size, *facts = cpp.projector_usage(path, loading.projector_params(image_max_tokens=49, threads=1))
        require(weights < size < 16 * MIB and tuple(facts) == expected, f"it gives {size} bytes and {facts} for {kind}")


def check_worker_limit(_: Toys) -> None:
    offer = CpuOffer(3 * MIB, host_free=lambda: 8 * MIB)
    memory = lib.ggml_backend_dev_buffer_type(offer.device)
    given, refused = (lib.ggml_backend_buft_alloc_buffer(memory, 2 * MIB) for _ in range(2))
    require(given and not refused and devices.memory(offer.device) == (MIB, 3 * MIB), "an allocation is not counted")
    lib.ggml_backend_buffer_free(given)
    require(devices.memory(offer.device) == (3 * MIB, 3 * MIB), "a buffer that is freed is still counted")


def _check_device_and_backend() -> None:
    """The fields behind their tables of functions are where they should be."""
    device = devices.cpu()
    require(device.reg == lib.ggml_backend_dev_backend_reg(device), "ggml_backend_device has other fields")
    backend = lib.ggml_backend_dev_init(device, ffi.NULL)
    require(backend.device == lib.ggml_backend_get_device(backend), "ggml_backend has other fields")
