"""Adaptive limits on the batch size and the call rate of one endpoint."""

import asyncio
import math
import time
from collections import deque

MAX_BATCH_CALLS = 100
DEFAULT_MIN_CALLS_PER_S = 10
"""A lower rate applies only if the node also sends `Retry-After`."""
MAX_WAIT_S = 120
FIRST_DOUBLING_S = 0.5
"""Doubling time of the rate after an isolated episode of rate-limit errors, such as provider overload."""
RECOVERY_DOUBLINGS = 20
"""After this many doublings the bound is above any real rate, so a new episode is an isolated one."""


class _AdaptiveLimit:
    """A limit that is reduced on rejection and then doubles periodically, since providers lift limits."""

    def __init__(self, maximum: float) -> None:
        self._maximum = self._reduced_to = maximum
        self._reduced_at, self._doubling_s = -math.inf, 1.0

    @property
    def value(self) -> float:
        doublings = min(max(time.monotonic() - self._reduced_at, 0) / self._doubling_s, 64)
        return min(self._reduced_to * math.pow(2, doublings), self._maximum)

    def reduce_to(self, limit: float, doubling_s: float) -> None:
        if limit < self.value:
            self._reduced_to, self._reduced_at, self._doubling_s = max(limit, 1), time.monotonic(), doubling_s

    def freeze(self, limit: float) -> None:
        """Lower the bound to `at_most`, and stop its growth until `resume()`."""
        self._reduced_to, self._reduced_at = max(min(limit, self.value), 1), math.inf

    def resume(self, doubling_s: float) -> None:
        self._reduced_at, self._doubling_s = time.monotonic(), doubling_s


class Throttle:
    def __init__(self) -> None:
        self._batch_calls, self._calls_per_s = _AdaptiveLimit(MAX_BATCH_CALLS), _AdaptiveLimit(math.inf)
        self._last_second: deque[tuple[float, int]] = deque()
        self._last_second_calls = 0
        self._wait_until = 0.0
        self._lock = asyncio.Lock()
        self._in_episode = False
        """An episode lasts from a rate-limit error to the next accepted request."""
        self._episode_ended_at, self._doubling_s = -math.inf, FIRST_DOUBLING_S

    @property
    def batch_calls(self) -> int:
        return int(min(self._batch_calls.value, self._calls_per_s.value))

    @property
    def wait_s(self) -> float:
        """The remainder of the delay that the node requested."""
        return max(0, self._wait_until - time.monotonic())

    def shrink_batches(self, rejected_batch_size: int) -> None:
        self._batch_calls.reduce_to(rejected_batch_size // 2, doubling_s=60)

    def reduce_rate(self, wait_s: float) -> None:
        """Halve the rate, and hold it there until `record_success()`.

        An episode during the recovery from another shows a lasting limit, so the next recovery is slower.
        """
        wait_s = min(wait_s, MAX_WAIT_S)
        if not self._in_episode:
            is_recurring = time.monotonic() - self._episode_ended_at < RECOVERY_DOUBLINGS * self._doubling_s
            self._doubling_s = (
                min(4 * self._doubling_s, max(3, 20 * wait_s)) if is_recurring else FIRST_DOUBLING_S
            )
            self._in_episode = True
        min_rate = DEFAULT_MIN_CALLS_PER_S if self.wait_s or not wait_s else self._calls_per_s.value / 2
        rate = max(self._count_recent_calls() / 2, min(min_rate, DEFAULT_MIN_CALLS_PER_S))
        self._calls_per_s.freeze(rate)
        self._wait_until = max(self._wait_until, time.monotonic() + wait_s)

    def record_success(self) -> None:
        """End the episode. A reply during the delay belongs to a request sent before the rate-limit error."""
        if self._in_episode and not self.wait_s:
            self._in_episode, self._episode_ended_at = False, time.monotonic()
            self._calls_per_s.resume(self._doubling_s)

    async def acquire_capacity(self, calls: int) -> None:
        """Wait until the rate limit allows `calls` more RPC calls. Callers are served in FIFO order."""
        async with self._lock:
            while (recent := self._count_recent_calls()) and recent + calls > self._calls_per_s.value:
                oldest_at, _ = self._last_second[0]
                await asyncio.sleep(oldest_at + 1.01 - time.monotonic())
            self._last_second.append((time.monotonic(), calls))
            self._last_second_calls += calls

    def _count_recent_calls(self) -> int:
        while self._last_second and self._last_second[0][0] < time.monotonic() - 1:
            self._last_second_calls -= self._last_second.popleft()[1]
        return self._last_second_calls
