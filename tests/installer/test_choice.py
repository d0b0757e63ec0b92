from dataclasses import replace

import pytest

from pannier.installer.choice import Host, NoArchiveError, archives, attempts, must_find_gpu

# As upstream's release workflow names them, with some that only look alike.
LINUX = "x64 arm64 vulkan-x64 vulkan-arm64 cuda-12.8-x64 cuda-13.5-x64 cuda-13.5-arm64 rocm-10.0-x64 sycl-fp16-x64"
WINDOWS = "cpu-x64 cpu-arm64 vulkan-x64 cuda-12.4-x64 cuda-13.5-x64 rocm-10.0-x64 opencl-adreno-arm64"
NAMES = [
    *(f"cudart-llama-b1-bin-ubuntu-{kind}.tar.gz" for kind in LINUX.split() if "cuda" in kind),
    *(f"cudart-llama-bin-win-{kind}.zip" for kind in WINDOWS.split() if "cuda" in kind),
    *(f"llama-b1-bin-{kind}.tar.gz" for kind in ("android-arm64", "macos-arm64", "macos-x64")),
    *(f"llama-b1-bin-ubuntu-{kind}.tar.gz" for kind in LINUX.split()),
    *(f"llama-b1-bin-win-{kind}.zip" for kind in WINDOWS.split()),
]
UBUNTU = Host("ubuntu", "x64", glibc=(2, 39))
NVIDIA = replace(UBUNTU, gpu_backends=("cuda", "vulkan"), cuda_driver=(13, 5), cuda_cards=((9, 0),))
AMD = replace(UBUNTU, gpu_backends=("rocm", "vulkan"))


@pytest.mark.parametrize(
    ("host", "backend", "kind"),
    [
        (UBUNTU, "cpu", "ubuntu-x64.tar.gz"),
        (replace(UBUNTU, glibc=(2, 35)), "vulkan", "ubuntu-vulkan-x64.tar.gz"),
        (replace(UBUNTU, architecture="arm64"), "cpu", "ubuntu-arm64.tar.gz"),
        (AMD, "rocm", "ubuntu-rocm-10.0-x64.tar.gz"),
        (Host("macos", "arm64"), "metal", "macos-arm64.tar.gz"),
        (Host("macos", "x64"), "cpu", "macos-x64.tar.gz"),
        (Host("win", "arm64"), "cpu", "win-cpu-arm64.zip"),
        (Host("win", "x64"), "vulkan", "win-vulkan-x64.zip"),
    ],
)
def test_each_system_gets_its_archive(host, backend, kind):
    assert archives(NAMES, "b1", host, backend) == [f"llama-b1-bin-{kind}"]


@pytest.mark.parametrize(
    ("driver", "cards", "version"),
    [
        ((13, 5), [(9, 0)], "13.5"),
        ((13, 0), [(9, 0)], "12.8"),  # this driver could not compile the newer archive's code
        ((13, 5), [(8, 9), (6, 1)], "12.8"),
        ((12, 4), [(8, 9)], "12.8"),
        ((), [], "12.8"),
    ],
)
def test_cuda_is_the_newest_that_the_driver_and_every_card_can_run(driver, cards, version):
    name = f"llama-b1-bin-ubuntu-cuda-{version}-x64.tar.gz"

    assert archives(NAMES, "b1", replace(NVIDIA, cuda_driver=driver, cuda_cards=cards), "cuda") == [
        name,
        f"cudart-{name}",
    ]


def test_cuda_runtime_for_windows_has_no_tag_in_its_name():
    chosen = archives(NAMES, "b1", replace(NVIDIA, system="win", glibc=(), cuda_driver=(12, 6)), "cuda")

    assert chosen == ["llama-b1-bin-win-cuda-12.4-x64.zip", "cudart-llama-bin-win-cuda-12.4-x64.zip"]


@pytest.mark.parametrize(
    ("host", "backend", "reason"),
    [
        (replace(NVIDIA, glibc=(2, 35)), "cuda", "needs glibc 2.39, and this system has 2.35"),
        (replace(UBUNTU, glibc=()), "cpu", "another C library"),
        (replace(NVIDIA, cuda_driver=(12, 4)), "cuda", "driver for CUDA 12.8, and this one is for 12.4"),
        (replace(NVIDIA, architecture="arm64", cuda_cards=((7, 0),)), "cuda", "CUDA 13.5 no longer supports"),
        (replace(UBUNTU, architecture="riscv64"), "cpu", "no cpu archive for ubuntu on riscv64"),
        (UBUNTU, "metal", "no metal archive"),
        (Host("macos", "arm64"), "cpu", "no cpu archive"),
    ],
)
def test_machine_that_no_archive_suits_is_told_why(host, backend, reason):
    with pytest.raises(NoArchiveError, match=reason):
        archives(NAMES, "b1", host, backend)


@pytest.mark.parametrize(
    ("host", "asked", "order"),
    [
        (UBUNTU, None, "cpu, build cpu"),
        (NVIDIA, None, "cuda, vulkan, cpu, build cpu"),
        (replace(NVIDIA, toolkits={"cuda"}), None, "cuda, vulkan, build cuda, cpu, build cpu"),
        (AMD, None, "vulkan, cpu, build cpu"),
        (replace(AMD, toolkits={"rocm"}), None, "rocm, vulkan, build rocm, cpu, build cpu"),
        (replace(UBUNTU, gpu_backends=("vulkan", "sycl")), None, "vulkan, cpu, build cpu"),
        (NVIDIA, "cuda", "cuda, build cuda"),
    ],
)
def test_gpu_comes_before_cpu_and_an_archive_before_a_build(host, asked, order):
    assert ", ".join("build " * each.from_source + each.backend for each in attempts(host, asked)) == order


def test_engine_must_find_only_a_card_that_is_known_to_be_there():
    assert must_find_gpu(NVIDIA, "cuda") and must_find_gpu(NVIDIA, "vulkan") and must_find_gpu(AMD, "rocm")
    assert not (must_find_gpu(UBUNTU, "cuda") or must_find_gpu(AMD, "vulkan") or must_find_gpu(NVIDIA, "cpu"))
