"""A deterministic event loop whose virtual time advances only when no callback is ready."""

import asyncio
import contextlib
import itertools
import math
import random
import uuid
from unittest import mock

ITERATION_S = 0.0001
"""The virtual duration of one iteration, so that code which never sleeps cannot stop the clock."""


class _Numbered:
    """Hashes by creation order, since a set of futures would otherwise iterate by memory address."""

    def __hash__(self):
        return self.number


class _Future(_Numbered, asyncio.Future):
    pass


class _Task(_Numbered, asyncio.Task):
    def __init__(self, coroutine, number, **options):
        self.number = number
        super().__init__(coroutine, **options)


class VirtualLoop(asyncio.BaseEventLoop):
    """Timers fire on the next multiple of `timer_resolution_s`, as on a busy machine.

    This makes rare coincidences common, and saves most iterations of the polling loops.
    """

    def __init__(self, timer_resolution_s):
        super().__init__()
        self.now, self.timer_resolution_s, self.iteration_count = 0.0, timer_resolution_s, 0
        self.on_task = lambda task, context: None
        self._numbers, self._selector = itertools.count(1), self

    def time(self):
        return 1000 + self.now

    def select(self, timeout):
        assert timeout is not None, "deadlock: no callback is ready and no timer is set"
        self.iteration_count += 1
        self.now = (
            math.ceil((self.now + timeout) / self.timer_resolution_s) * self.timer_resolution_s
            if timeout
            else self.now
        )
        self.now += ITERATION_S

    def create_future(self):
        future = _Future(loop=self)
        future.number = next(self._numbers)
        return future

    def create_task(self, coroutine, **options):
        task = _Task(coroutine, next(self._numbers), loop=self, **options)
        self.on_task(task, options.get("context"))
        return task

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    @contextlib.contextmanager
    def patch_time_and_ids(self, seed, wall_clock):
        """Replace the clocks and the sources of random ids with deterministic ones."""
        id_rng = random.Random(seed)
        with (
            mock.patch("time.time", wall_clock),
            mock.patch("time.monotonic", self.time),
            mock.patch("secrets.token_hex", lambda size: id_rng.randbytes(size).hex()),
            mock.patch("secrets.token_bytes", id_rng.randbytes),
            mock.patch("uuid.uuid4", lambda: uuid.UUID(bytes=id_rng.randbytes(16))),
        ):
            yield
