"""What the host has left for snapshots and checkpoints once the models have taken theirs."""

from collections.abc import Collection

from pannier.devices import host
from pannier.fleet.disk import DiskTier
from pannier.fleet.resident import Resident
from pannier.fleet.snapshots import Snapshots
from pannier.settings import Settings

_DEFAULT_LIMIT_BYTES = 8 << 30


class HostBudget:
    """Snapshots take at most half of what is spare, and a runner's checkpoints a quarter."""

    def __init__(self, settings: Settings, residents: Collection[Resident]) -> None:
        self._settings = settings
        self._residents = residents
        chosen = settings.snapshot_memory_bytes
        self._limit_bytes = min(_DEFAULT_LIMIT_BYTES, host.probe().total_bytes // 4) if chosen is None else chosen
        on_disk = settings.snapshot_disk_bytes
        self.snapshots = Snapshots(self._room, DiskTier(settings.cache_dir / "snapshots", on_disk) if on_disk else None)

    def largest_snapshot(self) -> int:
        return min(self._spare() // 2, max(self._limit_bytes, self._settings.snapshot_disk_bytes))

    def checkpoints(self) -> int:
        return min(self._spare() // 4, _DEFAULT_LIMIT_BYTES)

    def _room(self) -> int:
        return min(self._spare() // 2, self._limit_bytes)

    def _spare(self) -> int:
        runners = [runner for resident in self._residents if (runner := resident.live_runner)]
        planned = sum(runner.plan.host_share.total for runner in runners)
        coming = sum(runner.plan.host_share.total for runner in runners if not runner.facts)
        now = host.probe(self._settings.ram_bytes)
        return max(0, min(now.total_bytes - planned, now.free_bytes + self.snapshots.size - coming))
