import pytest

from pannier.planner import reserves
from pannier.planner.blame import cause, culprit
from pannier.planner.plan import HOST, MIB, Device, Placement, Share

PLACEMENT = Placement((("far:1/1", 2), ("GPU-a", 4), ("Vulkan0", 1)), projector_device="GPU-b")


@pytest.mark.parametrize(
    ("log", "device_id"),
    [
        ("alloc_buffer: allocating 1195.28 MiB on device 1: cudaMalloc failed: out of memory", "GPU-b"),
        ("CUDA error: out of memory\n  current device: 0, in function evaluate at ggml-cuda.cu:3000", "GPU-a"),
        ("ggml_gallocr_reserve_n: failed to allocate Vulkan0 buffer of size 1024\n", "Vulkan0"),
        ("  what():  vk::Device::allocateMemory: ErrorOutOfDeviceMemory\n", "Vulkan0"),
        ("ggml_metal_synchronize: error: command buffer 0 failed with status 5\n", None),
        ("[alloc_buffer] endpoint: far:1, device: 1, size: 2.00 MiB -> failed\n", "far:1/1"),
        ("error loading model: unable to allocate CUDA_Host buffer\n", HOST),
        ("terminate called after throwing an instance of 'std::bad_alloc'", HOST),
        ("failed to allocate CUDA5 buffer of size 1\n", None),
        ("GGML_ASSERT(n_outputs <= max) failed", None),
    ],
)
def test_failure_is_charged_to_the_device_that_the_log_names(log, device_id):
    assert culprit(log, PLACEMENT) == device_id


def test_vulkan_and_metal_failures_are_charged_to_a_device_of_their_own():
    lost = "ggml_vulkan: device lost on Vulkan1\n  what():  vk::Queue::submit: ErrorDeviceLost\n"
    refused = "error: command buffer 0 failed with status 5\nerror: Insufficient Memory (00000008)\n"

    assert culprit(lost, Placement((("Vulkan0", 1), ("Vulkan1", 1)))) == "Vulkan1"
    assert culprit(refused, Placement((("far:1", 1), ("MTL0", 1)))) == "MTL0"


def test_cause_shows_no_path_of_the_server():
    log = "print_info: fine\nllama_model_load: error loading model: cannot open /srv/my models/blob\nlast: failed\n"

    assert cause(log) == "error loading model: cannot open its file"


@pytest.mark.parametrize(
    ("held", "before", "now", "extra"),
    [
        (1450, 8000, 100, 450),  # the process's own figure wins over a neighbour's appetite
        (None, 8000, 6600, 400),
        (3, 8000, 6600, 400),  # another process has this number outside of the container
        (None, 8000, 100, None),
        (None, 8000, 7900, None),
        (None, None, 6600, None),
    ],
)
def test_driver_share_is_believed_only_where_it_can_be_the_runners(held, before, now, extra):
    share = Share("GPU-a", "CUDA0", 0, weights=1000 * MIB, reserve=600 * MIB)

    found = reserves.driver_bytes(share, *(figure and figure * MIB for figure in (held, before, now)))

    assert found == (extra and extra * MIB)


def test_operators_overhead_comes_on_top_of_every_reserve_but_the_hosts():
    for kind, added in (("gpu", 7), ("worker", 7), ("host", 0)):
        device = Device("d", "d", 0, 0, kind)
        assert reserves.reserve(device, None, 7) - reserves.reserve(device, None, 0) == added
