"""The faults that have been proven against each owner, and the resulting suspensions."""

import math
from typing import NamedTuple

from surefill_matcher.domain.errors import ConflictError
from surefill_matcher.domain.orders import CancelReason
from surefill_matcher.domain.records import Records

SUSPENSIONS_S = (0, 0, 5, 20, 60, 300, 3600)
"""Indexed by the owner's points, less one. A fault adds one point, or three if it cost gas."""
POINTS_TTL_S = 3600
MAX_RECORDS = 10_000


class Fault(NamedTuple):
    """Proof that an order cannot settle with any counterparty."""

    order_id: str
    reason: CancelReason
    detail: str


class OwnerRecord(NamedTuple):
    reason: CancelReason
    detail: str
    failures: int = 0
    wasted_gas: int = 0
    points: int = 0
    failed_at: float = 0
    suspended_until: float = 0


class Total(NamedTuple):
    failures: int = 0
    wasted_gas: int = 0


class Owners:
    def __init__(self) -> None:
        self.records = Records(OwnerRecord)
        self.totals = Records(Total)
        """Failed matches by reason, including those with no fault."""

    @property
    def wasted_gas(self) -> int:
        return sum(total.wasted_gas for total in self.totals.values())

    def add_failure(self, reason: str, gas: int) -> None:
        total = self.totals.get(reason, Total())
        self.totals[reason] = Total(total.failures + 1, total.wasted_gas + gas)

    def add_fault(self, owner: str, fault: Fault, *, gas: int, matched_at: float, now: float) -> None:
        """Matches that were in flight together add their points once."""
        record = self.records.get(owner) or OwnerRecord(fault.reason, fault.detail)
        points = 0 if now - record.suspended_until > POINTS_TTL_S else record.points
        added = 1 if not gas else len(SUSPENSIONS_S) if fault.reason is CancelReason.GAS_BURNED else 3
        points = points + added if matched_at >= record.failed_at else max(points, added)
        until = now + SUSPENSIONS_S[min(points, len(SUSPENSIONS_S)) - 1]
        self.records[owner] = OwnerRecord(
            fault.reason, fault.detail, record.failures + 1, record.wasted_gas + gas, points, now, until
        )
        if len(self.records) > MAX_RECORDS:
            del self.records[min(self.records, key=lambda each: self.records[each].suspended_until)]

    def check_not_suspended(self, owner: str, now: float) -> None:
        if (record := self.records.get(owner)) and record.suspended_until > now:
            raise ConflictError(
                f"is suspended for another {math.ceil(record.suspended_until - now)} s, since its matches"
                f" failed to settle; the last with {record.reason}: {record.detail}",
                field="action_json.owner",
            )
