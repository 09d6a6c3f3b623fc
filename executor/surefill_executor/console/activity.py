"""Counts the outcomes in each of the last 300 seconds, so that the charts have data on page load."""

import bisect
import itertools
from collections import Counter, deque
from collections.abc import Sequence

from pydantic import BaseModel

from surefill_executor.domain.settlement import Change
from surefill_executor.interface.wire import UNSETTLED, State
from surefill_executor.monitoring.metrics import compute_latencies_s
from surefill_infra.evm.values import Uint256

WINDOW_S = 300
MINUTE_S = 60
_FAILURE_STATES = UNSETTLED | {State.RELEASED}
_TERMINAL_STATES = _FAILURE_STATES | {State.SUCCESS}


class Period(BaseModel, frozen=True):
    at: int
    """Its first second."""
    settled: int
    failed: int
    median_s: float | None
    p99_s: float | None
    fee_wei: Uint256
    """The total for the settlements that reached a terminal state in this period."""


class RecentActivity:
    def __init__(self) -> None:
        self._history: deque[tuple[Period, Counter[float]]] = deque(maxlen=WINDOW_S)
        self._current_second, self._failed_count, self._fee_wei = 0, 0, 0
        self._latencies_s: list[float] = []

    def count_changes(self, changes: Sequence[Change], now: float) -> None:
        self._advance_to(int(now))
        self._latencies_s += compute_latencies_s(changes)
        self._failed_count += sum(change.type in _FAILURE_STATES for change in changes)
        self._fee_wei += sum(
            change.settlement.fee_wei or 0 for change in changes if change.type in _TERMINAL_STATES
        )

    def list_seconds(self, now: float) -> list[Period]:
        """Return the completed seconds that had at least one outcome."""
        self._advance_to(int(now))
        return [second for second, _ in self._history if second.at >= int(now) - WINDOW_S]

    def summarize_last_minute(self, now: float) -> Period:
        self._advance_to(int(now))
        start, latencies, failed_count, fee_wei = int(now) - MINUTE_S, Counter[float](), 0, 0
        for second, second_latencies in self._history:
            if second.at >= start:
                latencies.update(second_latencies)
                failed_count, fee_wei = failed_count + second.failed, fee_wei + second.fee_wei
        return _build_period(start, latencies, failed_count, fee_wei)

    def _advance_to(self, second: int) -> None:
        if second == self._current_second:
            return
        if self._latencies_s or self._failed_count:
            # Two significant digits keep the histogram small at any rate.
            latencies = Counter(float(f"{latency_s:.2g}") for latency_s in self._latencies_s)
            self._history.append(
                (_build_period(self._current_second, latencies, self._failed_count, self._fee_wei), latencies)
            )
        self._current_second, self._latencies_s, self._failed_count, self._fee_wei = second, [], 0, 0


def _build_period(at: int, latencies: Counter[float], failed_count: int, fee_wei: int) -> Period:
    values, total = sorted(latencies), latencies.total()
    ranks = list(itertools.accumulate(latencies[value] for value in values))
    median_s, p99_s = (
        values[bisect.bisect(ranks, total * percentile // 100)] if total else None for percentile in (50, 99)
    )
    return Period(at=at, settled=total, failed=failed_count, median_s=median_s, p99_s=p99_s, fee_wei=fee_wei)
