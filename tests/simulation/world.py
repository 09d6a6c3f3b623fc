"""State shared by one run: the random generator, the trace, and the simulated processes."""

import asyncio
import contextvars
import dataclasses
import random
import traceback
from collections import Counter

from tests.simulation.loop import VirtualLoop
from tests.simulation.plan import Plan

EPOCH = 1_800_000_000

_PROCESS = contextvars.ContextVar("process")


class World:
    def __init__(self, seed, *, print_trace=False, plan_overrides=None):
        """`plan_overrides` replaces fields of the plan that `seed` determines."""
        self.rng = random.Random(seed)
        self.plan = dataclasses.replace(Plan.draw_random(self.rng), **plan_overrides or {})
        self.loop = VirtualLoop(self.plan.timer_resolution_s)
        self.loop.on_task = lambda task, context: (
            context[_PROCESS] if context else get_current_process()
        ).track_task(task)
        self.processes, self.trace, self.event_kinds, self._waiters = [], [], set(), []
        self.faults_enabled, self.failure, self._print_trace = False, None, print_trace
        self.pending_rpc_faults = {}
        """By RPC method: a fault to inject while its next response is in transit."""
        self.delayed_tasks = []
        """Tasks that may outlast the fault phase, such as requests whose senders have timed out."""
        self.clock_offsets = Counter()
        """How many seconds each host's wall clock is ahead, by the name of its service or store."""
        self.commits_lost_at = {}
        """When each store last lost a commit, by name."""
        self.rollback_counts = Counter()
        """By the name of the store."""
        self.external = Process(self, "outside")
        """Runs everything outside the services: the chain, the callers and the faults."""

    def get_time(self):
        """Return the true time."""
        return EPOCH + self.loop.now

    def get_host_time(self):
        """Return the wall clock of the current process's host."""
        process = _PROCESS.get(None)
        return self.get_time() + (self.clock_offsets[process.name] if process else 0)

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def should_inject(self, fault_name):
        if is_injected := self.faults_enabled and self.rng.random() < self.plan.rates[fault_name]:
            self.event_kinds.add(fault_name)
        return is_injected

    def record_event(self, kind, *details):
        self.event_kinds.add(kind)
        self.trace.append(line := " ".join((f"{self.loop.now:9.4f}", kind, *map(str, details))))
        if self._print_trace:
            print(line)
        for kinds, waiter in self._waiters:
            if kind in kinds and not waiter.done():
                waiter.set_result(None)

    async def wait_for_event(self, *kinds):
        """Wait up to 3 s for an event of these `kinds`. Cancel the caller if the fault phase ends."""
        self._waiters.append((kinds, waiter := self.loop.create_future()))
        await asyncio.wait([waiter], timeout=3)
        await self.yield_randomly(30)
        if not self.faults_enabled:
            raise asyncio.CancelledError

    async def inject_delay(self, fault_name):
        if self.should_inject(fault_name):
            await asyncio.sleep(self.rng.choice((0.01, 0.01, 0.01, 1, 2)))

    async def retry_until_type(self, send_request, expected_type):
        """Call `send_request` until it returns an instance of `expected_type`."""
        while True:
            if isinstance(response := await send_request(), expected_type):
                return response
            await asyncio.sleep(0.5)

    def require(self, condition, message):
        """Fail the run unless `condition` holds. Stop the loop, since the product may catch an exception."""
        if not condition and self.failure is None:
            self.failure = message
            self.record_event("FAILED", message)
            self.loop.stop()

    def fail_with_exception(self, source, error):
        self.require(False, f"promise 7: {source} raised\n" + "".join(traceback.format_exception(error)))

    async def yield_randomly(self, max_iterations):
        for _ in range(int(self.rng.random() ** 2 * (max_iterations + 1))):
            await asyncio.sleep(0)


def get_current_process():
    return _PROCESS.get()


class Process:
    """A simulated process, which owns its tasks and theirs. It is observable only at its I/O points."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.tasks, self.is_dead = {}, False
        self.crash_countdown = None
        """The number of writes and sends until it crashes."""
        self.frozen_until = 0
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)
        world.processes.append(self)

    def spawn(self, coroutine):
        def report_exception(task):
            if not task.cancelled() and task.exception() and not self.is_dead:
                self.world.fail_with_exception(self.name, task.exception())

        task = self.world.loop.create_task(coroutine, context=self._context.copy())
        task.add_done_callback(report_exception, context=self._context.copy())
        return task

    def track_task(self, task):
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        if self.is_dead:
            task.cancel()

    def kill(self):
        self.is_dead = True
        for task in list(self.tasks):
            task.cancel()

    async def pass_io_point(self, max_iterations=2, *, has_effect=False):
        """Run before and after each commit, read and message. Cancel the caller if the process is dead."""
        if has_effect and self.crash_countdown is not None and self.world.faults_enabled and not self.is_dead:
            self.crash_countdown -= 1
            if self.crash_countdown < 0:
                self.world.record_event("crash", self.name)
                self.kill()
        if max_iterations:
            await self.world.yield_randomly(max_iterations)
        if self.frozen_until > self.world.loop.now:
            await asyncio.sleep(self.frozen_until - self.world.loop.now)
        if self.is_dead:
            raise asyncio.CancelledError
