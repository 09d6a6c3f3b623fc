"""Limits the share of the event loop's time that reads get, since the same loop matches orders."""

import asyncio
import time
import types
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")

SHARE_WHILE_TRADING = 0.2
SHARE_WHILE_IDLE = 0.8
BURST_S = 0.005
"""How far reads may run ahead of their share, so that short reads do not each need a timer."""
REQUEST_OVERHEAD_S = 0.0002
"""The CPU time of a request outside its handler."""
FRAME_OVERHEAD_S = 0.00002
"""The CPU time of a socket write outside the job that makes it."""
MAX_CONCURRENT_READS = 2
"""Per kind of read. The limit leaves PostgreSQL connections free for commits."""


class Pacer:
    """Reads and subscriber updates have separate CPU shares, so that neither delays the other."""

    def __init__(self) -> None:
        self._semaphores = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_CONCURRENT_READS)
        )
        self._owner_locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self.trading = _InFlightCounter()
        """Entered while an order or a cancel waits for its response."""
        self._reads, self.updates = (
            CpuShare(self._get_fraction, REQUEST_OVERHEAD_S),
            CpuShare(self._get_fraction, FRAME_OVERHEAD_S),
        )

    async def run(self, kind: str, read: Callable[[], Awaitable[T]]) -> T:
        """Run `read`. Each `kind` has its own semaphore, so a burst of one kind cannot starve the others."""
        async with self._semaphores[kind]:
            return await self._reads.run(read)

    def get_owner_lock(self, owner: str, kind: str) -> asyncio.Lock:
        """Return the lock that serializes an owner's multi-page reads. Interleaved, all would finish late."""
        return self._owner_locks.setdefault((owner, kind), asyncio.Lock())

    def _get_fraction(self) -> float:
        return SHARE_WHILE_TRADING if self.trading.count else SHARE_WHILE_IDLE


class _InFlightCounter:
    count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


class CpuShare:
    """Starts jobs in order, delaying each so that their CPU time stays within `fraction` of elapsed time."""

    def __init__(self, fraction: Callable[[], float], overhead_s: float) -> None:
        self._fraction, self._overhead_s = fraction, overhead_s
        self._lock = asyncio.Lock()
        self._next_start_at = 0.0

    async def run(self, job: Callable[[], Awaitable[T]]) -> T:
        """Run `job`. It cannot be preempted between awaits, so it must do at most a page of work there."""
        async with self._lock:
            if (wait_s := self._next_start_at - time.perf_counter()) > BURST_S:
                await asyncio.sleep(wait_s)
            self._charge_elapsed(time.perf_counter() - self._overhead_s)
        return await self._await_metered(job().__await__())

    def _charge_elapsed(self, started_at: float) -> None:
        self._next_start_at = (
            max(self._next_start_at, started_at) + (time.perf_counter() - started_at) / self._fraction()
        )

    @types.coroutine
    def _await_metered(self, coroutine: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await a coroutine, and charge for its running time but not for its waiting time."""
        error: BaseException | None = None
        while True:
            started_at = time.perf_counter()
            try:
                awaited = coroutine.throw(error) if error else coroutine.send(None)
            except StopIteration as stop_iteration:
                result: T = stop_iteration.value
                return result
            finally:
                self._charge_elapsed(started_at)
            try:
                error = None
                yield awaited
            except BaseException as thrown:
                error = thrown
