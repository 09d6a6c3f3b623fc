"""Estimates when blocks arrive, so that the node is polled only then."""

import itertools
from collections import deque

from surefill_infra.evm.blocks import Block

ARRIVALS_TO_LEARN = 4
MIN_INTERVAL_S = 0.4
"""With faster blocks, a schedule would save few reads."""
ARRIVAL_TOLERANCE_S = 0.2
"""A block's arrival time is known if a read at most this long before did not return it."""
EARLIER_STEP_S = 0.01
RETRY_S = 0.04
MAX_MISSED_SLOTS = 3
MAX_SLOTS_AVERAGED = 64


class BlockSchedule:
    """The schedule of a chain with a constant block interval. Times are on the caller's clock."""

    def __init__(self) -> None:
        self.interval_s = 0.0
        """0 while no schedule is known."""
        self._arrivals: deque[tuple[Block, float]] = deque(maxlen=ARRIVALS_TO_LEARN)
        self._head: Block | None = None
        self._read_at = self._arrived_at = 0.0
        self._slots = 0
        """The number of intervals averaged in `interval_s`."""
        self._streak = 0
        """Consecutive blocks that were late (positive), or present at the first poll (negative)."""

    @property
    def due_at(self) -> float:
        """When the block after the head is expected."""
        return self._arrived_at + self.interval_s

    @property
    def next_read_at(self) -> float:
        """When the next block is due. If it is late, soon after the last read, and then less often."""
        if self._read_at < self.due_at:
            return self.due_at
        late_s = (self._read_at - self.due_at) % self.interval_s
        return self._read_at + min(max(RETRY_S, late_s / 4), self.interval_s - late_s + 0.001)

    def record_head(self, head: Block, at: float, *, announced: bool = False) -> None:
        """Update the schedule with `head`, from a read that began at time `at`."""
        previous, previous_at = self._head, self._read_at
        self._head, self._read_at = head, at
        if previous is None or head.number <= previous.number:
            if self.interval_s and at > self.due_at + MAX_MISSED_SLOTS * self.interval_s:
                self._reset_interval()
            self._head = previous or head
        elif self.interval_s and announced:
            self._set_arrival_time(at)
        elif self.interval_s:
            self._adjust_phase(head.number - previous.number, at, previous_at)
        elif announced or at - previous_at < ARRIVAL_TOLERANCE_S:
            self._estimate_interval(head, at)

    def _estimate_interval(self, head: Block, at: float) -> None:
        self._arrivals.append((head, at))
        if len(self._arrivals) == ARRIVALS_TO_LEARN:
            oldest, oldest_at = self._arrivals[0]
            slots = head.number - oldest.number
            interval_s = (at - oldest_at) / slots
            # Timestamps are exact where blocks come a whole number of seconds apart.
            timestamp_interval_s, remainder = divmod(head.timestamp - oldest.timestamp, slots)
            if not remainder and abs(timestamp_interval_s - interval_s) * slots < ARRIVAL_TOLERANCE_S:
                interval_s, slots = timestamp_interval_s, MAX_SLOTS_AVERAGED
            if interval_s >= MIN_INTERVAL_S and all(
                abs(later_at - earlier_at - (later.number - earlier.number) * interval_s) <= interval_s / 8
                for (earlier, earlier_at), (later, later_at) in itertools.pairwise(self._arrivals)
            ):
                self.interval_s, self._arrived_at, self._slots, self._streak = interval_s, at, slots, 0

    def _adjust_phase(self, block_count: int, at: float, absent_at: float) -> None:
        """Shift the estimate later after a miss and earlier after a hit, in steps that double."""
        interval_s = self.interval_s
        expected = self._arrived_at + block_count * interval_s
        expected += max(0, (at - expected + interval_s / 4) // interval_s) * interval_s  # Missed slots.
        late_s, shift_s = at - expected, 0.0
        if absent_at >= expected:
            self._streak = max(self._streak, 0) + 1
            shift_s = min(late_s, RETRY_S * 2 ** min(self._streak - 1, 8))
        elif late_s < ARRIVAL_TOLERANCE_S:
            self._streak = min(self._streak, 0) - 1
            shift_s = min(late_s, -EARLIER_STEP_S * 2 ** (-self._streak - 1))
        self._set_arrival_time(expected + shift_s)
        if shift_s < -interval_s / 4:
            self._reset_interval()

    def _set_arrival_time(self, arrived_at: float) -> None:
        """Record `arrived_at` as the latest arrival, and correct the interval."""
        slots = max(1, round((arrived_at - self._arrived_at) / self.interval_s))
        self._slots = min(self._slots + slots, MAX_SLOTS_AVERAGED)
        error_s = arrived_at - self._arrived_at - slots * self.interval_s
        self.interval_s, self._arrived_at = self.interval_s + error_s / self._slots, arrived_at

    def reset_head(self) -> None:
        """Reset after a fork, since block numbers may decrease."""
        self._head = None
        self._reset_interval()

    def _reset_interval(self) -> None:
        self.interval_s = 0
        self._arrivals.clear()
