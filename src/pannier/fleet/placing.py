"""The fleet's one door to devices and plans. Every method may block, and may be called from any thread."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial

from msgspec.structs import replace

from pannier.devices import nvidia, workers
from pannier.devices.machine import Machine
from pannier.fleet.costs import MeasuredCosts
from pannier.fleet.measurements import MeasurementCache, measurements_name
from pannier.fleet.policy import room
from pannier.planner import blame, drafts, fitting, reserves, search
from pannier.planner.plan import Device, Files, LoadOptions, Plan, is_cuda, worker_of
from pannier.settings import Settings

_LARGEST_GUESSED_POOL = 4096


class Placer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._machine = Machine(settings.workers, settings.ram_bytes, settings.integrated_gpus)
        self._open = lru_cache(32)(lambda name: MeasurementCache(settings.cache_dir / "plans" / name))
        self._gpu_free: dict[str, int] = {}  # by the latest probe, which callers' adjustments do not change
        self._gpu_free_before: dict[str, dict[str, int]] = {}  # when each model was last planned

    def probe(self, busy: Collection[str] = (), snapshot_bytes: int = 0) -> list[Device]:
        """Every device as it is now, the host last. Workers in `busy` belong to a runner, and have no room."""
        devices = self._machine.probe(busy, snapshot_bytes)
        self._gpu_free = {device.id: device.free_bytes for device in devices if device.kind == "gpu"}
        return devices

    def plan(self, files: Files, devices: Sequence[Device], options: LoadOptions, min_tokens: int) -> Plan:
        """The best plan whose pool holds `min_tokens`. If it does not fit, its reasons give the numbers."""
        if self._gpu_free:
            self._gpu_free_before[files.identity] = self._gpu_free
        with self._costs(files) as costs:
            return search.plan(costs, self._with_reserves(files, devices), options, min_tokens)

    def drafted(self, files: Files, plan: Plan, devices: Sequence[Device], options: LoadOptions) -> Plan:
        """A plan that was made for these devices, with the model's draft if what it leaves of them holds that."""
        if not (plan.fits and options.draft):
            return plan
        plan = replace(plan, reasons=(*plan.reasons, *files.notes))
        if not files.draft:
            return plan
        with self._costs(files) as costs:
            return drafts.with_draft(plan, files.draft, fitting.Fitter(costs, self._with_reserves(files, devices)))

    def grown(self, files: Files, plan: Plan, devices: Sequence[Device], pool_tokens: int) -> Plan | None:
        """The same placement with a larger pool, if the old context is freed first. Powers of two need no dry run."""
        with self._costs(files) as costs:
            return drafts.grown(costs, plan, self._with_reserves(files, devices), pool_tokens)

    def largest_context(self, files: Files, devices: Sequence[Device], options: LoadOptions) -> int:
        """The longest request under any placement, up to the trained length. No GPU is touched to find it."""
        with MeasuredCosts(files, self._measurements(files), reachable=()) as costs:
            return search.largest_context(costs, self._with_reserves(files, devices), options)

    def embeds(self, files: Files) -> bool:
        with self._costs(files) as costs:
            return costs.traits.pooling

    def find(self, files: Files, question: room.Question, latest_tokens: int) -> room.Room | None:
        """Room by a fresh probe. A pool starts with space for the latest conversation, but takes no layers for it."""
        leased = {id_ for tenant in question.tenants for id_ in tenant.plan.placement.device_ids if worker_of(id_)}
        planner = room.Planner(
            partial(self.plan, files),
            partial(self.grown, files),
            partial(self.largest_context, files),
            partial(self.embeds, files),
            partial(self.drafted, files),
        )
        devices = self.probe(leased, question.snapshot_bytes)
        return room.find(question, devices, planner, min(latest_tokens, _LARGEST_GUESSED_POOL))

    def needs_rehearsal(self, files: Files, plan: Plan) -> bool:
        """A device's driver takes memory of its own on the first hard steps, unless this plan has been through them."""
        return bool(plan.placement.device_ids) and self._measurements(files).get(_rehearsal_key(plan)) is None

    def remember_rehearsal(self, files: Files, plan: Plan, pid: int) -> None:
        """Note what the runner's driver has taken beyond the plan. Call it straight after the rehearsal."""
        measurements = self._measurements(files)
        for share in (share for share in plan.shares if is_cuda(share.id)):
            before = self._gpu_free_before.get(files.identity, {}).get(share.id)
            extra = reserves.driver_bytes(share, nvidia.held_by(share.id, pid), before, nvidia.free_bytes(share.id))
            if extra is not None:
                measurements.put(
                    _driver_key(share.id), b"%d" % max(extra, self._driver_bytes(measurements, share.id) or 0)
                )
        measurements.put(_rehearsal_key(plan), b"")
        measurements.save()

    def culprit(self, log_tail: str, plan: Plan) -> str | None:
        """The device to charge a failure to. Call it once the runner is gone: its workers are asked if they live."""
        if named := blame.culprit(log_tail, plan.placement):
            return named
        used = {device_id: worker for device_id in plan.placement.device_ids if (worker := worker_of(device_id))}
        silent = (device_id for device_id, (address, _) in used.items() if workers.probe(address)[0].problem)
        return next(silent, None)

    def _measurements(self, files: Files) -> MeasurementCache:
        return self._open(measurements_name(files))

    def _costs(self, files: Files) -> MeasuredCosts:
        reachable = [device_id for device_id, free in self._gpu_free.items() if free >= reserves.DRY_RUN_BYTES]
        return MeasuredCosts(files, self._measurements(files), reachable)

    def _with_reserves(self, files: Files, devices: Sequence[Device]) -> list[Device]:
        measurements, overhead = self._measurements(files), self._settings.gpu_overhead_bytes
        return [
            replace(
                device, reserve_bytes=reserves.reserve(device, self._driver_bytes(measurements, device.id), overhead)
            )
            for device in devices
        ]

    @staticmethod
    def _driver_bytes(measurements: MeasurementCache, device_id: str) -> int | None:
        noted = measurements.get(_driver_key(device_id))
        return None if noted is None else int(noted)


def _rehearsal_key(plan: Plan) -> str:
    return f"rehearsed {plan.placement!r} {plan.shape!r} {plan.draft!r}"


def _driver_key(device_id: str) -> str:
    return f"driver {device_id}"
