"""Real workers on loopback: devices that compute, and that really run out of memory."""

import os
import subprocess
import sys
import tempfile

import psutil

from pannier.units import parse_size


def _bytes(size):
    return parse_size(size) if isinstance(size, str) else int(size)


class Worker:
    """`with Worker("64MiB") as worker:` gives `.address` and `.process`.

    With `really`, it still reports `memory`, but allocations beyond `really` fail.
    """

    def __init__(self, memory, *, really=None, port=0, cards="", **env):
        self._memory, self._really, self._port = _bytes(memory), really, port
        self._env = {"PANNIER_THREADS": "1", "CUDA_VISIBLE_DEVICES": cards} | env

    def __enter__(self):
        options = ["--listen", f"127.0.0.1:{self._port}", "--memory", str(self._memory)]
        self._log = tempfile.TemporaryFile("a+")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pannier", "worker", *options],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            # A fixed threshold makes glibc give large blocks back at once, so a limit bites where it is set.
            env={**os.environ, **self._env, "MALLOC_MMAP_THRESHOLD_": "131072"},
        )
        line = next((line for line in self.process.stdout if line.startswith("Offering")), None)
        assert line, f"the worker did not start:\n{self.log()}"
        self.address = line.split()[-1]
        if self._really is not None:
            self.squeeze(self._really)
        return self

    def __exit__(self, *_):
        self.process.kill()
        with self.process, self._log:
            pass

    def squeeze(self, leaving=0):
        """Take away all memory but what it uses now and `leaving` more. It goes on reporting its whole capacity."""
        with open(f"/proc/{self.process.pid}/status") as status:  # noqa: PTH123
            used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData:"))
        self.limit(used + _bytes(leaving))

    def limit(self, data_bytes):
        """Limit all its data, whatever it holds already. With a few bytes, every further allocation fails."""
        psutil.Process(self.process.pid).rlimit(psutil.RLIMIT_DATA, (data_bytes, psutil.RLIM_INFINITY))

    def log(self):
        self._log.seek(0)
        return self._log.read()
