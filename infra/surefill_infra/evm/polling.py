"""Schedules reads of the head: soon after each block, with few reads in between."""

import time

from surefill_infra.evm.blocks import Block
from surefill_infra.evm.schedule import BlockSchedule

IDLE_POLL_S = 2.5
MAX_IDLE_POLL_S = 12
MIN_POLL_S = 0.02
DEFAULT_POLL_S = 0.08
ANNOUNCED_POLL_S = 1
"""A subscription can stop delivering while its socket stays open."""
UNSUBSCRIBE_AFTER_S = 10


class PollScheduler:
    def __init__(self, *, local: bool) -> None:
        self._max_interval_s = IDLE_POLL_S if local else MAX_IDLE_POLL_S
        self.schedule = BlockSchedule()
        self.blocks_on_demand = False
        """The node mines a block per transaction, even if the blocks appear periodic."""
        self._head_hash = ""
        self._announced_hash: str | None = None
        """The latest announced hash that has not been read. Empty if an announcement may have been missed."""
        self._receives_announcements = False
        self._read_at = self._last_activity_at = self._sent_at = time.monotonic()
        self._watched_at = self._read_at - UNSUBSCRIBE_AFTER_S

    @property
    def needs_subscription(self) -> bool:
        return time.monotonic() - self._watched_at < UNSUBSCRIBE_AFTER_S

    @property
    def is_scheduled(self) -> bool:
        return bool(self.schedule.interval_s) and not self.blocks_on_demand

    @property
    def expects_block(self) -> bool:
        """Whether the next read will probably return a new head."""
        return self.is_scheduled or self._announced_hash is not None or self._sent_at > self._read_at

    def record_watch(self) -> None:
        self._watched_at = time.monotonic()

    def record_send(self) -> None:
        self._sent_at = self._last_activity_at = time.monotonic()

    def record_announcement(self, block_hash: str | None) -> None:
        self._receives_announcements = self._receives_announcements or block_hash is not None
        if block_hash != self._head_hash:
            self._announced_hash = block_hash or ""

    def begin_read(self) -> tuple[float, str | None]:
        """Return the `read_start` argument for `end_read()`."""
        announced_hash, self._announced_hash = self._announced_hash, None
        return time.monotonic(), announced_hash

    def end_read(self, head: Block, read_start: tuple[float, str | None], *, watching: bool) -> None:
        self._read_at, announced_hash = read_start
        self.schedule.record_head(head, self._read_at, announced=watching and announced_hash == head.hash)
        if head.hash != self._head_hash:
            self._head_hash, self._last_activity_at = head.hash, self._read_at
            if announced_hash is None and self._announced_hash is None:
                self._receives_announcements = False
        if self._announced_hash == head.hash:
            self._announced_hash = None

    def is_current(self, *, subscribed: bool) -> bool:
        if not self.is_scheduled or self._announced_hash is not None:
            return False
        # Without a subscription to announce it, an early block requires a margin.
        margin_s = 0 if subscribed and self._receives_announcements else self.schedule.interval_s / 8
        return time.monotonic() < self.schedule.due_at - margin_s

    def get_next_read_time(self, *, watching: bool, subscribed: bool) -> float:
        if not watching:
            idle_s = self._read_at - self._watched_at
            return self._read_at + min(max(idle_s / 5, IDLE_POLL_S), self._max_interval_s)
        if self._announced_hash is not None:
            return self._read_at
        if subscribed and self._receives_announcements:
            return max(self._read_at, self.schedule.due_at if self.is_scheduled else 0) + ANNOUNCED_POLL_S
        if self.is_scheduled:
            return self.schedule.next_read_at
        if self._sent_at > self._read_at:
            return self._read_at + MIN_POLL_S
        interval_s = min(MIN_POLL_S + (self._read_at - self._sent_at) / 4, DEFAULT_POLL_S)
        return self._read_at + min(max(interval_s, (self._read_at - self._last_activity_at) / 50), 1)
