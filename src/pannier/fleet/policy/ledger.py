"""Every byte that the fleet has promised: to loads, to pools that grow, as loans to runners, and to snapshots."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pannier.planner.plan import HOST, Device, Plan

MOST_SNAPSHOTS = 512  # each takes a descriptor, and a place in its runner's index


@dataclass(slots=True)
class Account:
    """What one runner may take."""

    plan: Plan
    host_bytes: int  # with what it has on devices that share the host's memory
    # Until the runner has allocated it, no probe sees it: by device, with the copy of the KV cache that a growth needs.
    pending: dict[str, int]
    on_host: Collection[str] = ()
    copy_bytes: int = 0  # of host_bytes, freed by the time that it is settled
    loan_bytes: int = 0  # for checkpoints, and for snapshots on their way out
    cut_to: int | None = None  # the smaller loan that it has been told of, until it says that it is within it


class Held(NamedTuple):
    size: int
    holder: Hashable


@dataclass(slots=True)
class Ledger:
    """Plans come first. Of the host's memory that they leave, loans take at most half, and snapshots the other half."""

    snapshot_limit_bytes: int
    host_bytes: int = 0  # all that the fleet can have of it, by the latest probe
    accounts: dict[Hashable, Account] = field(default_factory=dict)
    snapshots: dict[str, Held] = field(default_factory=dict)  # least recently used first
    snapshot_bytes: int = 0
    version: int = 0  # changes when a probe would see something else

    @property
    def is_settled(self) -> bool:
        return not any(account.pending for account in self.accounts.values())

    @property
    def is_covered(self) -> bool:
        """Whether all that is reserved can be allocated now: no loan is still out of the same bytes."""
        return self._lent <= self._spare

    def observe(self, host: Device) -> None:
        """Take a probe's word for what other programs leave. The ledger must be settled."""
        ours = sum(account.host_bytes for account in self.accounts.values())
        self.host_bytes = min(host.total_bytes, host.free_bytes + self.snapshot_bytes + ours)

    def reserve(self, holder: Hashable, plan: Plan, on_host: Collection[str], host_bytes: int) -> None:
        """Set memory aside for a load or, if the holder has a plan already, for its growth."""
        old = self.accounts.get(holder) or Account(plan, 0, {})
        before = {share.id: share.total for share in old.plan.shares} if holder in self.accounts else {}
        copy_bytes = cache_bytes(old.plan) if before else 0
        total = copy_bytes + sum(share.total for share in plan.shares if share.id in on_host)
        pending = {share.id: max(0, share.total - before.get(share.id, 0)) for share in plan.shares}
        pending[HOST] = max(0, total - old.host_bytes)
        self.accounts[holder] = Account(plan, total, pending, on_host, copy_bytes, old.loan_bytes, old.cut_to)
        self.host_bytes = host_bytes

    def shrink(self, holder: Hashable, plan: Plan) -> None:
        """The runner is told to free a part of its plan. That counts as held until it is settled."""
        account = self.accounts[holder]
        kept = sum(share.total for share in plan.shares if share.id in account.on_host)
        account.plan, account.copy_bytes = plan, account.host_bytes - kept

    def settle(self, holder: Hashable) -> None:
        """The runner has allocated its plan, and freed any copy."""
        account = self.accounts[holder]
        account.host_bytes -= account.copy_bytes
        account.pending, account.copy_bytes = {}, 0
        self.version += 1

    def release(self, holder: Hashable) -> None:
        del self.accounts[holder]
        self.version += 1

    def lend(self, borrowers: Collection[Hashable]) -> list[tuple[Hashable, int]]:
        """Divide the loans by the size of the KV caches, and return those that change."""
        caches = sum(cache_bytes(account.plan) for account in self.accounts.values())
        changes = []
        for holder in borrowers:
            account = self.accounts[holder]
            share = _rounded(self._spare // 2 * cache_bytes(account.plan) // max(caches, 1))
            loan = min(share, _rounded(account.loan_bytes + max(0, self._spare // 2 - self._lent)))
            if account.cut_to is None and loan != account.loan_bytes:
                account.cut_to = loan if loan < account.loan_bytes else None
                account.loan_bytes = max(loan, account.loan_bytes)
                changes.append((holder, loan))
        return changes

    def repaid(self, holder: Hashable) -> None:
        account = self.accounts[holder]
        assert account.cut_to is not None
        account.loan_bytes, account.cut_to = account.cut_to, None

    def add_snapshot(self, snapshot_id: str, size: int, holder: Hashable) -> None:
        self.snapshots[snapshot_id] = Held(size, holder)
        self.snapshot_bytes += size

    def use_snapshot(self, snapshot_id: str) -> None:
        if held := self.snapshots.pop(snapshot_id, None):
            self.snapshots[snapshot_id] = held

    def remove_snapshot(self, snapshot_id: str) -> None:
        if held := self.snapshots.pop(snapshot_id, None):
            self.snapshot_bytes -= held.size

    @property
    def has_too_many_snapshots(self) -> bool:
        room = min(self.snapshot_limit_bytes, self._spare // 2, max(0, self._spare - self._lent))
        return self.snapshot_bytes > room or len(self.snapshots) > MOST_SNAPSHOTS

    def trim_snapshots(self, favoured: Collection[Hashable]) -> list[str]:
        """Give up the least recently used until the rest fit, those of the favoured holders last."""
        dropped = []
        for snapshot_id in sorted(self.snapshots, key=lambda each: self.snapshots[each].holder in favoured):
            if not self.has_too_many_snapshots:
                break
            self.remove_snapshot(snapshot_id)
            dropped.append(snapshot_id)
        return dropped

    @property
    def _spare(self) -> int:
        return max(0, self.host_bytes - sum(account.host_bytes for account in self.accounts.values()))

    @property
    def _lent(self) -> int:
        return sum(account.loan_bytes for account in self.accounts.values())


def cache_bytes(plan: Plan) -> int:
    """A pool grows by way of a copy on the host of all that it holds, which is at most this."""
    return sum(share.cache for share in plan.shares)


def _rounded(size: int) -> int:
    """Down to four binary digits, so that a loan does not change with every probe."""
    shift = max(0, size.bit_length() - 4)
    return size >> shift << shift
