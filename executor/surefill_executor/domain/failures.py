"""Decides whether a call that failed a simulation is rejected, or waits.

A call is rejected only if it fails alone, with every key, and no call of ours can change that.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(slots=True)
class FailureRecord:
    """A queued call that has failed a simulation."""

    horizon_seq: int
    """The newest settlement at its first failure. Later ones cannot delay its rejection."""
    is_viable: bool = False
    """It passes after some of the calls in flight, or with another key."""
    is_first_failure: bool = True

    def is_blocked(self, oldest_unmined_seq: int | None) -> bool:
        return oldest_unmined_seq is not None and oldest_unmined_seq <= self.horizon_seq


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureEvidence:
    """One failed call's simulations with ample gas, for every key: alone, and after each blocking call."""

    sender: str
    passing_keys: Collection[str]
    """The keys with which any run passed."""
    passing_alone_keys: Collection[str]
    is_blocked: bool
    has_unclaimed_calls: bool
    """Some unsigned calls were not simulated together with this one."""
    has_earlier_viable_call: bool


class FailureDecision(enum.Enum):
    REJECT = enum.auto()
    WAIT = enum.auto()
    LEAVE_TO_OTHER_KEY = enum.auto()


def decide_failure(record: FailureRecord, evidence: FailureEvidence) -> FailureDecision:
    if evidence.passing_alone_keys and evidence.sender not in evidence.passing_keys:
        return FailureDecision.LEAVE_TO_OTHER_KEY
    if evidence.passing_keys:
        return FailureDecision.WAIT
    # An unsigned call may yet supply what this one lacks. On a retry, it is in flight or in the same claim.
    if record.is_first_failure and evidence.has_unclaimed_calls:
        return FailureDecision.WAIT
    if (evidence.is_blocked or record.is_first_failure) and evidence.has_earlier_viable_call:
        return FailureDecision.WAIT
    return FailureDecision.REJECT
