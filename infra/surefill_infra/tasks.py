"""Background tasks, retry loops and request coalescing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, NoReturn, TypeVar

import structlog

from surefill_infra.alerts import Alerts
from surefill_infra.backoff import ExponentialBackoff
from surefill_infra.errors import Unavailable

log = structlog.get_logger()
Item = TypeVar("Item")
Result = TypeVar("Result")

_background_tasks: set[asyncio.Task[Any]] = set()


def spawn_task(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Run `coroutine` to completion, even if the caller is cancelled or drops the task."""

    def on_done(task: asyncio.Task[Result]) -> None:
        _background_tasks.discard(task)
        if not task.cancelled():
            task.exception()

    task = asyncio.create_task(coroutine)
    _background_tasks.add(task)
    task.add_done_callback(on_done)
    return task


async def cancel_tasks(*tasks: asyncio.Task[Any]) -> None:
    """Cancel `tasks` until all are done, since `gather` can replace a cancellation with a child's error."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=1)
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_with_backoff(name: str, step: Callable[[], Awaitable[object]], alerts: Alerts) -> NoReturn:
    """Call `step` in a loop, with backoff after an error. An unexpected error also raises an alert."""
    backoff = ExponentialBackoff(initial_s=0.05, max_s=1)
    while True:
        try:
            await step()
        except Unavailable as error:
            if not backoff.delay_s:
                log.warning("unavailable", loop=name, cause=str(error))
        except Exception as error:
            alerts.report_bug(name, error)
        else:
            backoff.reset()
            continue
        await asyncio.sleep(backoff.increase())


class Wakeup:
    """An auto-resetting event for one waiter. A `set()` between waits ends the next `wait()` at once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._event.wait()
        self._event.clear()


def compute_linger_s(batch_size: int, max_linger_s: float) -> float:
    """Return how long to accumulate items after a batch of `batch_size`, to amortize the cost per batch.

    A single item has no delay. The delay reaches `max_linger_s` only above 250 items per second.
    """
    return min(0.004 * (batch_size - 1), max_linger_s)


class RequestCoalescer(Generic[Item, Result]):
    """Serves concurrent callers with one call of `run`, so that they share a commit or a round trip.

    A batch consists of the items submitted while the previous batch ran, so it always starts after its
    callers called, and a single caller is not delayed. `run` returns a result or an exception per item.
    Cancelling a caller does not withdraw its item.

    Under load, the next batch is delayed by up to `linger_s`; see `compute_linger_s()`.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[list[Result | Exception]]],
        limit: int = 1000,
        linger_s: float = 0,
    ) -> None:
        self._process_batch, self._max_batch_size, self._linger_s = run, limit, linger_s
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []
        self._is_draining = False

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if not self._is_draining:
            self._is_draining = True
            spawn_task(self._drain_pending())
        return future

    async def _drain_pending(self) -> None:
        try:
            while batch := self._pending[: self._max_batch_size]:
                del self._pending[: self._max_batch_size]
                try:
                    results = await self._process_batch([item for item, _ in batch])
                except Exception as error:
                    results = [error] * len(batch)
                for (_, future), result in zip(batch, results, strict=True):
                    if future.done():
                        continue
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
                delay_s = compute_linger_s(len(batch) + len(self._pending), self._linger_s)
                if delay_s and len(self._pending) < self._max_batch_size:
                    await asyncio.sleep(delay_s)
        finally:
            self._is_draining = False
