"""Prevents calls in flight from exceeding a shared on-chain limit when no simulation covers them all."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from surefill_executor.domain.call import Limit, StoredCall
from surefill_infra.evm import words

MIN_WINDOW = 16
SUCCESSES_PER_WINDOW_SLOT = 20
"""So at most 5% of a contract's calls can revert because of calls of ours that were not simulated first."""

LimitKey: TypeAlias = tuple[str, bytes]
"""The contract and the calldata that read a limit."""


class LimitDecision(enum.Enum):
    SEND = enum.auto()
    WAIT = enum.auto()
    """The decision depends on calls in flight, or on a read that failed."""
    FITS_TWICE = enum.auto()
    """It has no id, and a second equal call would be treated as a repeat of it."""


class InFlightLimits:
    """The amounts that the calls which this instance is signing or has signed consume if they succeed.

    `caller` is the `msg.sender` that a call's contract sees.
    """

    def __init__(self) -> None:
        self._calls: dict[int, tuple[str, list[tuple[LimitKey, int]]]] = {}
        self._amounts: dict[LimitKey, int] = {}
        self._call_counts: Counter[str] = Counter()
        self._success_counts: Counter[str] = Counter()
        """By contract, since its last mined revert."""

    def get_keys_to_read(self, calls: Iterable[tuple[StoredCall, str]]) -> list[LimitKey]:
        """Return the limits whose value `admit_call` needs. `calls` has pairs of a call and its caller."""
        # A call that must be unique needs its limits read even if it shares them with no other.
        uses = Counter(
            _get_key(limit, caller)
            for call, caller in calls
            for limit in call.limits * (1 + call.policy.must_be_unique)
        )
        return [key for key, count in uses.items() if count > 1 or key in self._amounts]

    def get_windows(self, calls: Iterable[StoredCall]) -> Counter[str]:
        """Return, by contract, how many more calls may be sent without a simulation after those in flight."""
        return Counter(
            {
                to: max(MIN_WINDOW, self._success_counts[to] // SUCCESSES_PER_WINDOW_SLOT)
                - self._call_counts[to]
                for to in {call.to for call in calls}
            }
        )

    def admit_call(self, call: StoredCall, caller: str, values: Mapping[LimitKey, int]) -> LimitDecision:
        """Mark `call` as in flight if it may be sent. If it is then not signed, call `remove_call`."""
        self.remove_call(call.seq)
        is_unique = is_unknown = False
        amounts = []
        for limit in call.limits:
            key, amount = _get_key(limit, caller), limit.amount
            in_flight = self._amounts.get(key, 0)
            remaining = (
                limit.capacity - values.get(key, 0) if limit.kind == "used" else values.get(key, amount)
            )
            if remaining - in_flight < amount <= remaining:
                return LimitDecision.WAIT
            is_unique |= remaining < 2 * amount
            # A call in flight may still revert, so only mined calls can prove that no capacity remains.
            is_unknown |= key not in values or remaining - in_flight < 2 * amount
            if amount <= remaining:
                amounts.append((key, amount))
        if call.policy.must_be_unique and not is_unique:
            return LimitDecision.WAIT if is_unknown else LimitDecision.FITS_TWICE
        self._add_amounts(call, amounts)
        return LimitDecision.SEND

    def add_call(self, call: StoredCall, caller: str) -> None:
        self.remove_call(call.seq)
        self._add_amounts(call, [(_get_key(limit, caller), limit.amount) for limit in call.limits])

    def remove_call(self, seq: int, *, succeeded: bool | None = None) -> None:
        """Release the call's amounts. `succeeded` is its result on chain, if it has mined."""
        if not (entry := self._calls.pop(seq, None)):
            return
        contract, amounts = entry
        self._call_counts[contract] -= 1
        if succeeded is not None:
            self._success_counts[contract] = self._success_counts[contract] + 1 if succeeded else 0
        for key, amount in amounts:
            if remaining := self._amounts.pop(key, 0) - amount:
                self._amounts[key] = remaining

    def _add_amounts(self, call: StoredCall, amounts: list[tuple[LimitKey, int]]) -> None:
        self._calls[call.seq] = call.to, amounts
        self._call_counts[call.to] += 1
        for key, amount in amounts:
            self._amounts[key] = self._amounts.get(key, 0) + amount


def _get_key(limit: Limit, caller: str) -> LimitKey:
    if limit.kind == "left_for_caller":
        return limit.contract, limit.read + words.encode_address(caller)
    return limit.contract, limit.read
