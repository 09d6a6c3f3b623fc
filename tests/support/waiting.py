"""Polls conditions, with timeouts long enough for a loaded machine."""

import asyncio
import inspect
import time

TIMEOUT_S = 45
POLL_INTERVAL_S = 0.05


async def _evaluate_condition(condition):
    value = condition()
    return await value if inspect.isawaitable(value) else value


async def wait_until(condition, *, timeout_s=TIMEOUT_S):
    """Call `condition` (sync or async) until it returns a truthy value, and return that value.

    An `AssertionError` from `condition` counts as false, and is raised only after `timeout_s`.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            value = await _evaluate_condition(condition)
            assert value, f"still {value!r} after {timeout_s} s"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(POLL_INTERVAL_S)


async def assert_stays_true(condition, *, duration_s):
    """Assert that `condition` stays true for `duration_s`. Prefer `wait_until()` where it can serve."""
    __tracebackhide__ = True
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        assert await _evaluate_condition(condition), f"the condition became false within {duration_s} s"
        await asyncio.sleep(POLL_INTERVAL_S)
