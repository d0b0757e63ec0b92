"""What a projector takes. It is measured on the CPU: mtmd really allocates, and on a full card it would abort."""

import os
from contextlib import closing

from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import cpp, loading, log, logged_sizes
from pannier.engine.llama.library import ffi, lib
from pannier.engine.llama.model import Model
from pannier.engine.llama.projector_graphs import GraphMeter
from pannier.errors import RunnerError
from pannier.planner.costs import Projector
from pannier.planner.plan import Placement

MOST_IMAGE_TOKENS = 4096
_LOWEST_LIMIT = 256


def measure(path: str, model: Model) -> Projector:
    return _queried(path, model) if capabilities.has(Capability.PROJECTOR_USAGE) else _logged(path, model)


def try_to_open(path: str) -> None:
    """Raise with llama.cpp's reason if it cannot load the projector, with no model beside it."""
    with log.capture() as captured:
        projector = lib.mtmd_init_from_file(os.fsencode(path), ffi.NULL, loading.projector_params(0, threads=1))
    if not projector:
        raise loading.failure("the projector", captured.complaints, Placement())
    lib.mtmd_free(projector)


def _queried(path: str, model: Model) -> Projector:
    """The query covers only a warm-up input. That is enough, and no weight is read, where every input has its size."""

    def usage(image_max_tokens: int, *, warm_up: bool = True) -> cpp.ProjectorUsage:
        params = loading.projector_params(image_max_tokens, threads=1)
        params.warmup = warm_up
        with log.capture():
            return cpp.projector_usage(path, params)

    def obeys(limit: int) -> bool:
        return usage(limit).image_max_tokens == limit

    with log.capture() as captured:
        own = cpp.projector_usage(path, loading.projector_params(0, threads=1))
    if not own.size:
        raise loading.failure("the projector", captured.complaints, Placement())
    varies = own.image_max_tokens > 0 or obeys(MOST_IMAGE_TOKENS)
    if not varies and not lib.mtmd_get_cap_from_file(os.fsencode(path)).inp_audio:
        return Projector(own.size, 0, own.non_causal)
    with closing(GraphMeter(path, model, warm_up=False)) as meter:
        weights, audio, square = usage(0, warm_up=False).size, meter.audio_bytes(), meter.largest_square()
        if not square:
            return Projector(max(own.size, weights + audio), max(0, own.image_max_tokens), own.non_causal)
        most = max(own.image_max_tokens, square)
        if most > MOST_IMAGE_TOKENS and obeys(MOST_IMAGE_TOKENS):
            most = MOST_IMAGE_TOKENS
        least = _least_tokens(meter, most)
        halves = (most >> shift for shift in range(most.bit_length(), 0, -1))
        lower = [limit for limit in halves if limit >= max(_LOWEST_LIMIT, 2 * least) and obeys(limit)]
        sizes, scratch = {}, {}
        for limit in (*lower, most):
            sizes[limit] = max(usage(limit).size, weights + meter.image_bytes(limit))
            scratch[limit] = meter.scratch_bytes
    return Projector(sizes.pop(most), most, own.non_causal, least, sizes, scratch)


def _logged(path: str, model: Model) -> Projector:
    """Without the query, sizes come from the log, and images have one limit only."""
    with closing(GraphMeter(path, model, warm_up=True)) as meter:
        weights, warm_up = logged_sizes.projector_bytes(meter.log)
        if not weights or not warm_up:
            raise RunnerError(
                "this build of llama.cpp does not tell how much memory a projector takes; "
                "run `pannier engine install` for the build that Pannier is tested with"
            )
        most = min(meter.largest_square(), MOST_IMAGE_TOKENS)
        graph = max(warm_up, meter.audio_bytes(), meter.image_bytes(most) if most else 0)
        return Projector(
            weights + graph, most, meter.non_causal, _least_tokens(meter, most), {}, {most: meter.scratch_bytes}
        )


def _least_tokens(meter: GraphMeter, most: int) -> int:
    """At most half the limit, since scaling a narrow image up to a minimum can give it twice as many."""
    return min(logged_sizes.advised_image_tokens(meter.log), most // 2)
