"""What a projector takes. It is measured on the CPU: mtmd really allocates, and on a full card it would abort."""

import bisect
import math
import os

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import cpp, loading, log, logged_sizes, vision
from pannier.engine.llama.library import Pointer, ffi, lib
from pannier.engine.llama.model import Model
from pannier.errors import RunnerError
from pannier.planner.costs import Projector
from pannier.planner.plan import Placement

_SMALL_SIDE = 64  # pixels


def measure(path: str, model: Model) -> Projector:
    return _queried(path) if capabilities.has(Capability.PROJECTOR_USAGE) else _loaded(path, model)


def _queried(path: str) -> Projector:
    """The graph is that of a warm-up image, which may be smaller than the largest that the projector accepts.

    Lowering the limit shrinks the graph only from there down, which tells how large an image was measured.
    """

    def usage(image_max_tokens: int) -> cpp.ProjectorUsage:
        return cpp.projector_usage(path, loading.projector_params(image_max_tokens, threads=1))

    with log.capture() as captured:
        size, most_tokens, non_causal = usage(0)
    if not size:
        raise loading.failure("the projector", captured.complaints, Placement())
    sides = range(1, math.isqrt(max(0, most_tokens)) + 1)
    smaller = bisect.bisect(sides, False, key=lambda side: usage(side * side).size >= size)
    if smaller in (0, len(sides)):  # the graph does not depend on the limit, or only the limit itself gives it
        return Projector(size, max(0, most_tokens), non_causal)
    return Projector(size, sides[smaller] ** 2, non_causal)


def _loaded(path: str, model: Model) -> Projector:
    """The slow way: read the weights, and take the sizes from the log."""
    with log.capture() as captured:
        projector = lib.mtmd_init_from_file(os.fsencode(path), model.pointer, loading.projector_params(0, threads=1))
    if not projector:
        raise loading.failure("the projector", captured.complaints, Placement())
    with ffi.gc(projector, lib.mtmd_free):
        size, side = logged_sizes.projector_bytes(captured.text), logged_sizes.warm_up_side(captured.text)
        if not size:
            raise RunnerError(
                "this build of llama.cpp does not tell how much memory a projector takes; "
                "run `pannier engine install` for the build that Pannier is tested with"
            )
        least, most = (_tile_tokens(projector, each) if side else 0 for each in (_SMALL_SIDE, side))
        return Projector(size, most if most > least else 0, lib.mtmd_decode_use_non_causal(projector, ffi.NULL))


def _tile_tokens(projector: Pointer, side: int) -> int:
    with vision.split(projector, side, side) as parts:
        return max(map(lib.mtmd_input_chunk_get_n_tokens, filter(vision.is_tile, parts)), default=0)
