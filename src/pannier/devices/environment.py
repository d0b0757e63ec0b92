"""The environment of a process that runs llama.cpp."""

import sys

from pannier import llama_build
from pannier.planner.plan import Placement

# Libraries read these as they load, so they are set when a process is started.
PROCESS_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # or an abort starts a debugger
    "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with ggml's
    # By default a thread spins for milliseconds on another that has lost its core, and a step takes 100 times as long.
    "GOMP_SPINCOUNT": "3000",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, where the system has them to give, for the KV cache
}
_NO_CARDS = "-1" if sys.platform == "win32" else ""  # Windows unsets a variable that is set to nothing


def runner_environment(placement: Placement) -> dict[str, str]:
    """What to set before the first load. CUDA then sees only the placement's cards, and makes no context on others."""
    variables: dict[str, str] = {}
    if "cuda" in llama_build.backends():  # ROCm obeys the variable too, and must not be blinded by it
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(placement.cuda_ids) or _NO_CARDS
    return variables
