"""An epoch is one process's tenure of a key. Its rules keep a call from running twice after any restore.

Reserve: an epoch signs a call only below a nonce limit that one of its confirmed transactions declared.
Fence: before it signs a call, no-ops consume the nonces that every unclosed epoch reserved.
Close: an epoch is closed once the journal is known to hold all that it signed. It then needs no fence.

So a call that the journal lacks lies below a limit that is on chain, and is either read or can never mine.
The constants here set costs and delays. No value of them affects that invariant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefill_executor.domain.tags import MAX_RESERVED_NONCES, Reservation

IDLE_RESERVED_NONCES = 16
"""The burst that is signed without waiting for a confirmation, and so the no-ops that a crash costs."""
LEGACY_EPOCH = 0
"""The epoch of release 0.2.0, which declared no limits. It is taken to reserve `IDLE_RESERVED_NONCES`."""

CRASH_WINDOW_S = 3600
FREE_RESTART_COUNT = 5
MAX_OPEN_DELAY_S = 600


class EpochRecord(NamedTuple):
    opened_at: float
    is_closed: bool
    has_calls: bool


class EpochProgress(NamedTuple):
    """The stored state of one key and its current epoch."""

    next_nonce: int
    fence_limit: int
    """Lower nonces must be consumed. It covers the limits of the key's other epochs that are not closed."""
    confirmed_nonce: int
    """The nonce of the epoch's last confirmed transaction, or -1."""
    confirmed_limit: int
    unconfirmed_nonce: int | None
    """The nonce of the epoch's last transaction that can still be confirmed."""
    lowest_unread_nonce: int
    """Every transaction that used a lower nonce is in the journal."""

    @property
    def is_fence_confirmed(self) -> bool:
        return self.confirmed_nonce + 1 >= max(1, self.fence_limit)

    @property
    def is_fenced(self) -> bool:
        """Whether every call that another epoch signed is in the journal, or can never mine."""
        return self.is_fence_confirmed and self.lowest_unread_nonce > self.confirmed_nonce

    def get_no_op_nonces(self) -> range:
        """Return the nonces at which no-ops are due, to fence or to renew an exhausted reservation."""
        has_capacity = self.is_fence_confirmed and self.confirmed_limit > self.next_nonce
        last_needed_nonce = max(self.fence_limit - 1, self.confirmed_nonce + 1)
        is_in_flight = self.unconfirmed_nonce is not None and self.unconfirmed_nonce >= last_needed_nonce
        if has_capacity or is_in_flight:
            return range(0)
        return range(self.next_nonce, max(self.fence_limit, self.next_nonce + 1))


@dataclass(slots=True)
class Epoch:
    """The current epoch, in the memory of the process that holds the key."""

    id: int
    confirmed_limit: int = 0
    """Calls are signed only below this nonce. It is 0 until the fence is complete."""
    declared_limit: int = 0
    confirmed_nonce: int = 0
    call_count: int = 0
    recent_crash_count: int = 0

    def reserve_for_calls(self, nonces: range, backlog_count: int = 0) -> list[Reservation]:
        """Return a reservation for each of `nonces`, at which calls are about to be signed.

        The transactions that await confirmation measure how many nonces one confirmation needs. Each recent
        crash halves what may be reserved beyond the calls signed, which bounds the cost of a crash loop.
        """
        demand = backlog_count + max(0, nonces.start - self.confirmed_nonce - 1)
        max_demand = max(MAX_RESERVED_NONCES >> self.recent_crash_count, self.call_count)
        self.call_count += len(nonces)
        limit = nonces.stop + IDLE_RESERVED_NONCES + min(demand, max_demand)
        self.declared_limit = min(max(self.declared_limit, limit), nonces[-1] + MAX_RESERVED_NONCES)
        return [Reservation(self.id, min(self.declared_limit, n + MAX_RESERVED_NONCES)) for n in nonces]

    def reserve_for_no_ops(self, nonces: range) -> list[Reservation]:
        """Only the last no-op reserves nonces, so that a crash during a fence does not extend it."""
        limit = nonces.stop + IDLE_RESERVED_NONCES
        self.declared_limit = max(self.declared_limit, limit)
        return [Reservation(self.id, limit if nonce == nonces[-1] else nonce + 1) for nonce in nonces]


def count_recent_crashes(records: Sequence[EpochRecord], now: float) -> int:
    return sum(not record.is_closed and now - record.opened_at < CRASH_WINDOW_S for record in records)


def get_open_delay_s(records: Sequence[EpochRecord], now: float) -> float:
    """Return the backoff before an epoch's first no-op. `records` are the earlier epochs, newest first.

    It doubles with each crash since the key last signed a call. A clean restart counts for its one no-op.
    """
    crash_count = 0.0
    for record in records:
        if record.has_calls:
            break
        crash_count += 1 / (IDLE_RESERVED_NONCES + 1) if record.is_closed else 1
    if crash_count < FREE_RESTART_COUNT:
        return 0
    backoff_s: float = min(2 ** (crash_count - FREE_RESTART_COUNT + 1), MAX_OPEN_DELAY_S)
    return max(0, backoff_s - max(0, now - records[0].opened_at))
