"""The environment of a process that runs llama.cpp."""

from pannier import llama_build
from pannier.planner.plan import Placement


def runner_environment(placement: Placement) -> dict[str, str]:
    """What to set before the first load. CUDA then sees only the placement's cards, and makes no context on others."""
    variables = {"GGML_NO_BACKTRACE": "1"}  # or an abort starts a debugger
    if "cuda" in llama_build.backends():  # ROCm obeys the variable too, and must not be blinded by it
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(placement.cuda_ids)
    return variables
