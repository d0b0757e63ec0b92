"""The RPC worker. It runs in the process of `pannier worker`."""

import os
import threading
from typing import NoReturn

from pannier.devices import host, workers
from pannier.engine.llama.worker import Worker
from pannier.errors import PannierError
from pannier.units import format_size


def serve(address: str, capacity: int | None, threads: int) -> NoReturn:
    """Offer this machine's devices at an IPv4 address, and say so once they answer."""
    worker = Worker(capacity, host.free_bytes)
    offered = ", ".join(f"{format_size(size)} of {name}" for name, size in worker.offered().items())
    # In a thread, since the native loop never returns to Python to notice Ctrl+C.
    server = threading.Thread(target=worker.serve, args=(address, threads), daemon=True)
    server.start()
    while server.is_alive() and workers.probe(address.replace("0.0.0.0", "127.0.0.1"))[0].problem:
        server.join(0.01)
    try:
        if server.is_alive():
            print(f"Offering {offered} at {address}", flush=True)
        while server.is_alive():
            server.join(0.5)  # on Windows, Ctrl+C does not end a wait without a timeout
    except KeyboardInterrupt:
        os._exit(130)  # an orderly exit would unload the library under the running thread
    raise PannierError(f"the socket at {address} failed; start the worker again")
