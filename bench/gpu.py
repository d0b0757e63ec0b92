"""The checks that need a real NVIDIA card: `python -m bench.gpu`. It fills the first card, so use an idle one."""

import argparse
import ctypes
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import pynvml

from bench import gpu_answers, synthetic
from pannier.planner.plan import MIB
from tests.support import tiny
from tests.support.server import Server
from tests.support.streams import Stream, generate, loaded

BUFFERS = "weights", "cache", "compute", "projector", "draft"


def memory():
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))


def hog():
    """A second process: for each line of MiB on its input, it allocates until only that much is free."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    assert not (
        cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context)
    )
    for line in sys.stdin:
        for block in 1024 * MIB, 64 * MIB, 2 * MIB:
            while not cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
                pointer = ctypes.byref(ctypes.c_uint64())
                if free.value - block < int(line) * MIB or cuda.cuMemAlloc_v2(pointer, ctypes.c_size_t(block)):
                    break
        print(free.value // MIB, flush=True)


@contextmanager
def squeezer():
    command = [sys.executable, "-m", "bench.gpu", "--hog"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def leave(mebibytes):
            print(mebibytes, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield leave


def card(server, name):
    return loaded(server)[name]["plan"]["devices"][0]


def work_hard(server, name):
    streams = [Stream(server, name, f"{n} " + "text " * 40 * n, 40 + 5 * n) for n in range(12)]
    assert all(stream.last().get("done") for stream in streams), [stream.last() for stream in streams]


def server_makes_no_context(server):
    assert memory().used - server.idle_used < 16 * MIB
    return "the idle server and its spare runner hold nothing on the card"


def driver_share(server):
    found = []
    for name in "large", *(f"tiny-{arch}" for arch in tiny.ARCHITECTURES):
        before = memory().used
        generate(server, name).raise_for_status()
        share = card(server, name)
        planned = sum(share[buffer] for buffer in BUFFERS)
        rehearsed = memory().used - before - planned
        work_hard(server, name)
        assert share["layers"]
        found.append(f"{name} {rehearsed // MIB} then {(memory().used - before - planned) // MIB}")
        server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        assert memory().used - before < 16 * MIB, "memory is not back when the runner is reaped"
    return "MiB beyond the plan, after the rehearsal and then after work: " + ", ".join(found)


def squeezed_before_a_load(server):
    found = []
    with squeezer() as leave:
        for mebibytes in 7000, 3500:
            free = leave(mebibytes)
            generate(server, "large").raise_for_status()
            work_hard(server, "large")
            found.append(f"{free} MiB free: {card(server, 'large')['layers']} layers, {memory().free // MIB} MiB left")
            server.http.post("/api/generate", json={"model": "large", "keep_alive": 0})
    return "; ".join(found)


def squeezed_in_mid_answer(server):
    with squeezer() as leave:
        leave(9000)
        streams = [Stream(server, "large", f"Stream {n}", 700) for n in range(3)]
        for stream in streams:
            stream.wait_for(50)
        free = leave(0)
        work_hard(server, "large")
        assert [stream.last().get("eval_count") for stream in streams] == [700] * 3, [s.last() for s in streams]
        recoveries = server.log().count("The runner of large")
        return f"with {free} MiB left, every stream finished, after {recoveries} recoveries"


def squeezed_after_a_remembered_load(server):
    """With no rehearsal, the driver has yet to take its share when the memory goes."""
    for _ in range(2):
        server.http.post("/api/generate", json={"model": "tiny-llama", "keep_alive": 0})
        server.http.post("/api/generate", json={"model": "tiny-llama"}).raise_for_status()
    with squeezer() as leave:
        leave(0)
        work_hard(server, "tiny-llama")
        recoveries = server.log().count("The runner of tiny-llama")
        return f"every stream finished, on {card(server, 'tiny-llama')['name']}, after {recoveries} recoveries"


def killed_in_mid_answer(server):
    streams = [Stream(server, "large", f"Stream {n}", 600) for n in range(3)]
    for stream in streams:
        stream.wait_for(50)
    started = time.perf_counter()
    subprocess.run(["kill", "-KILL", str(loaded(server)["large"]["pid"])], check=True)
    time.sleep(0.1)
    streams[0].wait_for(len(streams[0].text) + 1)
    pause = time.perf_counter() - started
    assert [stream.last().get("eval_count") for stream in streams] == [600] * 3
    return f"every stream finished, after a pause of {pause:.1f} s"


CHECKS = (
    *(server_makes_no_context, driver_share, squeezed_before_a_load, squeezed_in_mid_answer),
    *(killed_in_mid_answer, squeezed_after_a_remembered_load, *gpu_answers.CHECKS),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(check.__name__ for check in CHECKS))
    parser.add_argument("--trained", type=Path, help="a GGUF of SmolLM2-1.7B-Instruct; by default it is downloaded")
    parser.add_argument("--hog", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hog:
        return hog()
    pynvml.nvmlInit()
    idle_used, failures = memory().used, 0
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        server.idle_used, server.trained = idle_used, options.trained
        checks = [check for check in CHECKS if not options.only or check.__name__ in options.only]
        if set(checks) - set(gpu_answers.CHECKS):
            server.add("large", synthetic.write("8b", Path(folder)))
        for arch in tiny.ARCHITECTURES:
            server.model(f"tiny-{arch}")
        for check in checks:
            try:
                print(f"{check.__name__}: {check(server)}", flush=True)
            except Exception:
                failures += 1
                traceback.print_exc()
            for name in loaded(server):
                server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        print(*(line for line in server.log().splitlines() if " /api/" not in line), sep="\n", file=sys.stderr)
    return failures


if __name__ == "__main__":
    sys.exit(main())
