"""What to keep free on each device beside the buffers that a dry run counts."""

from pannier.planner.plan import MIB, Device, Share

# Until a rehearsal has shown better: the CUDA context, cuBLAS's workspace, the scratch pool and captured graphs.
# `python -m bench.gpu` measures them, and docs/memory.md has the figures.
FIRST_TIME_GPU_BYTES = 832 * MIB
# On top of what a rehearsal showed, for graphs of batch sizes that it did not run.
REHEARSAL_MARGIN_BYTES = 64 * MIB
# The runner's interpreter, libraries and vocabulary.
RUNNER_BYTES = 128 * MIB
WORKSPACE_BYTES = 64 * MIB
# A dry run makes a context on a card, and is left to a stand-in if that would crowd whatever runs there.
DRY_RUN_BYTES = 2 * FIRST_TIME_GPU_BYTES


def reserve(device: Device, driver_bytes: int | None, overhead_bytes: int) -> int:
    """The reserve, given what this model's rehearsals there have shown and what the operator wants left free."""
    if device.kind == "host":
        return RUNNER_BYTES
    if device.kind == "worker":  # it keeps its own driver's share back from what it reports
        return overhead_bytes
    return overhead_bytes + (FIRST_TIME_GPU_BYTES if driver_bytes is None else driver_bytes + REHEARSAL_MARGIN_BYTES)


def workspace(host: Share, spare_bytes: int) -> int:
    """What a runner may use to be quicker on the CPU, for kernels and lanes. Nothing is given up for it."""
    return min(WORKSPACE_BYTES, 2 * host.weights, spare_bytes) if host.layers else 0


def driver_bytes(share: Share, held: int | None, free_before: int | None, free_now: int | None) -> int | None:
    """What a runner took of a card beyond its share's buffers, or None if that cannot be told.

    Containers often hide what a process holds. The fall in free memory then serves, unless it is so far from the plan
    that another process must have had a part in it.
    """
    planned = share.total - share.reserve
    if held is not None and held >= planned:
        return held - planned
    if free_before is None or free_now is None:
        return None
    extra = free_before - free_now - planned
    return extra if FIRST_TIME_GPU_BYTES // 8 <= extra <= 4 * FIRST_TIME_GPU_BYTES else None
