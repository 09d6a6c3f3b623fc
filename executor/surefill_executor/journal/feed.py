"""Delivers every committed change, in order, to the waiters and listeners in this process."""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from surefill_executor.domain.settlement import Change, Settlement
from surefill_executor.domain.states import OPEN
from surefill_executor.journal import event_log
from surefill_executor.journal.cache import estimate_size
from surefill_infra.db import Database
from surefill_infra.tasks import Wakeup

MAX_RECENT_CHANGES = 10_000
MAX_RECENT_BYTES = 8 * 2**20
PAGE_SIZE = 1_000


class Feed:
    """This process's commits are published directly. Other instances' commits, and any gaps, are polled."""

    def __init__(self, database: Database, cursor: int) -> None:
        self._database, self.cursor = database, cursor
        self.listeners: list[Callable[[Sequence[Change]], None]] = []
        self._recent: deque[Change] = deque()
        self._recent_sizes: deque[int] = deque()
        self._recent_bytes = 0
        self._terminal: dict[int, Settlement] = {}
        """By `seq`, the settlements whose latest change is terminal and in `_recent`."""
        self._waiters: defaultdict[int, set[asyncio.Future[Settlement | None]]] = defaultdict(set)
        self._published = asyncio.Event()
        self._gap_detected = Wakeup()
        self.closed = False

    def publish_changes(self, changes: Sequence[Change]) -> None:
        if not (changes := [change for change in changes if change.seq > self.cursor]):
            return
        if changes[0].seq != self.cursor + 1:
            self._gap_detected.set()
            return
        self.cursor = changes[-1].seq
        sizes = [estimate_size(change.settlement) for change in changes]
        self._recent.extend(changes)
        self._recent_sizes.extend(sizes)
        self._recent_bytes += sum(sizes)
        for seq, settlement in {change.settlement.seq: change.settlement for change in changes}.items():
            self._terminal.pop(seq, None)
            if settlement.state not in OPEN:
                self._terminal[seq] = settlement
                self._notify_waiters(seq, settlement)
        self._evict_oldest()
        for listener in self.listeners:
            listener(changes)
        self._published.set()
        self._published.clear()

    async def poll_store(self) -> None:
        changes = await self._read_changes(self.cursor, PAGE_SIZE)
        self.publish_changes(changes)
        if len(changes) < PAGE_SIZE:
            await self._gap_detected.wait(0.03 if self._database.shared else 1)

    async def wait_for_outcome(self, settlement: Settlement, wait_s: float) -> Settlement | None:
        """Return `settlement` once it is terminal, or None after `wait_s` or at shutdown."""
        if settlement.state not in OPEN:
            return settlement
        if (terminal := self._terminal.get(settlement.seq)) and terminal.version > settlement.version:
            return terminal
        if self.closed:
            return None
        loop, waiters = asyncio.get_running_loop(), self._waiters[settlement.seq]
        waiter: asyncio.Future[Settlement | None] = loop.create_future()
        waiters.add(waiter)
        timer = loop.call_later(wait_s, _resolve_waiter, waiter, None)
        try:
            return await waiter
        finally:
            timer.cancel()
            waiters.discard(waiter)
            if not waiters:
                self._waiters.pop(settlement.seq, None)

    async def wait_for_change(self, seq: int, wait_s: float) -> None:
        """Wait at most `wait_s` for a change after `seq`."""
        if seq >= self.cursor and not self.closed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._published.wait()

    async def get_changes_after(self, seq: int, limit: int = PAGE_SIZE) -> list[Change]:
        """Return up to `limit` changes after `seq`, from memory if they are recent."""
        if (lag := self.cursor - seq) > len(self._recent):
            return await self._read_changes(seq, limit)
        return list(itertools.islice(reversed(self._recent), max(0, lag - limit), max(0, lag)))[::-1]

    def find_recent_change(self, seq: int) -> Change | None:
        """Return the change `seq` if it is in memory."""
        lag = self.cursor - seq
        return self._recent[-1 - lag] if 0 <= lag < len(self._recent) else None

    def close(self) -> None:
        self.closed = True
        self._published.set()
        for seq in list(self._waiters):
            self._notify_waiters(seq, None)

    def _evict_oldest(self) -> None:
        while len(self._recent) > MAX_RECENT_CHANGES or self._recent_bytes > MAX_RECENT_BYTES:
            settlement = self._recent.popleft().settlement
            self._recent_bytes -= self._recent_sizes.popleft()
            if self._terminal.get(settlement.seq) is settlement:
                del self._terminal[settlement.seq]

    def _notify_waiters(self, seq: int, settlement: Settlement | None) -> None:
        for waiter in self._waiters.get(seq, ()):
            _resolve_waiter(waiter, settlement)

    async def _read_changes(self, seq: int, limit: int) -> list[Change]:
        return await self._database.read(
            lambda connection: event_log.read_events_after(connection, seq, limit)
        )


def _resolve_waiter(waiter: asyncio.Future[Settlement | None], settlement: Settlement | None) -> None:
    if not waiter.done():
        waiter.set_result(settlement)
