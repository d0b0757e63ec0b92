"""What a model's failures have taught about its next load. The cheapest thing is given up first."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from pannier.planner.plan import Device, LoadOptions, Plan

_SMALLEST_BATCH = 128
_TRUSTED_SHARE = 0.75  # of what a device failed to give
_STRIKES = 5  # failures after which a device is not used at all
_MOST_LOADS = 12
_MOST_UNEXPLAINED_LOADS = 3


@dataclass(frozen=True, slots=True)
class Backoff:
    draft: bool = True
    cuda_graphs: bool = True
    batch_tokens: int | None = None
    ceilings: dict[str, int] = field(default_factory=dict)  # bytes: the most to ask of a device, whatever it reports
    strikes: dict[str, int] = field(default_factory=dict)
    slowness: float = 1.0  # how much longer than usual its runner may be silent
    failed_loads: int = 0  # in a row
    unexplained_loads: int = 0  # of those, with no device to blame

    @property
    def is_exhausted(self) -> bool:
        return self.failed_loads >= _MOST_LOADS or self.unexplained_loads >= _MOST_UNEXPLAINED_LOADS

    def after_failed_load(self, *, explained: bool) -> Backoff:
        unexplained = self.unexplained_loads + (not explained)
        return replace(self, failed_loads=self.failed_loads + 1, unexplained_loads=unexplained)

    def for_next_load(self) -> Backoff:
        return replace(self, failed_loads=0, unexplained_loads=0)

    def after_stall(self, *, unexplained_load: bool) -> Backoff:
        """It may only have been slow, and surely was if the workers that it seemed to wait for are alive."""
        return replace(self, slowness=self.slowness * (6 if unexplained_load else 1.5))

    def after(self, plan: Plan, device_id: str, *, in_a_step: bool) -> Backoff:
        """Learn from a device's running out of memory."""
        if plan.draft:
            return replace(self, draft=False)
        if in_a_step and self.cuda_graphs and device_id in plan.placement.cuda_ids:
            return replace(self, cuda_graphs=False)
        strikes = self.strikes.get(device_id, 0) + 1
        planned = sum(share.total for share in plan.shares if share.id == device_id)
        trusted = 0 if strikes >= _STRIKES else int(planned * _TRUSTED_SHARE**strikes)
        return replace(
            self,
            batch_tokens=max(_SMALLEST_BATCH, plan.shape.batch_tokens // 2) if in_a_step else self.batch_tokens,
            ceilings=self.ceilings | {device_id: trusted},
            strikes=self.strikes | {device_id: strikes},
        )

    def limit(self, devices: Sequence[Device], held: Plan | None = None) -> list[Device]:
        """The devices with no more room than is still trusted, less what the model holds of it already."""
        taken = {share.id: share.total for share in held.shares} if held else {}
        room = {device_id: max(0, ceiling - taken.get(device_id, 0)) for device_id, ceiling in self.ceilings.items()}
        return [structs.replace(d, free_bytes=min(d.free_bytes, room.get(d.id, d.free_bytes))) for d in devices]

    def applied_to(self, options: LoadOptions) -> LoadOptions:
        batch_tokens = self.batch_tokens or options.batch_tokens
        return structs.replace(options, batch_tokens=batch_tokens, draft=options.draft and self.draft)

    @property
    def environment(self) -> dict[str, str]:
        return {} if self.cuda_graphs else {"GGML_CUDA_DISABLE_GRAPHS": "1"}
