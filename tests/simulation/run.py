"""Runs one seed: a fault phase, then a recovery phase in which all work must finish consistently."""

import asyncio
import contextlib
from functools import partial
from unittest import mock

from surefill_executor.interface import wire
from surefill_infra.db import Database
from tests.simulation import accounts, sample_contracts, services
from tests.simulation.callers import Callers
from tests.simulation.chain import Chain
from tests.simulation.faults import Faults
from tests.simulation.journal_checker import JournalChecker
from tests.simulation.lost_transactions import LostTransactions
from tests.simulation.matcher_checker import MatcherChecker
from tests.simulation.network import Client, Stream
from tests.simulation.node import Node
from tests.simulation.stores import StoreHost
from tests.simulation.traders import Traders
from tests.simulation.world import World

RECOVERY_TIMEOUT_S = 300
"""All work must finish within this time of the last fault."""
HOLD_REVIEW_S = 4
MAX_ITERATIONS_PER_S = 2000
"""A higher average rate of loop iterations indicates a busy loop."""


def run_seed(seed, journal, matcher_store, **options):
    """Run `seed` and return its `World`, whose `failure` is set if a check failed."""
    world = World(seed, **options)
    loop = world.loop
    loop.set_exception_handler(lambda loop, context: None)
    with loop.patch_time_and_ids(seed, world.get_host_time), contextlib.closing(loop):
        world.record_event("plan", world.plan)
        simulation = Simulation(world, journal, matcher_store)
        with (
            mock.patch.object(Database, "open", simulation.open_database),
            mock.patch(
                "surefill_executor.domain.epochs.IDLE_RESERVED_NONCES", world.plan.idle_reserved_nonces
            ),
            mock.patch("aiohttp.web.StreamResponse", Stream),
            mock.patch("surefill_executor.service.replace_routes", services.replace_routes),
        ):
            world.external.spawn(simulation.simulate()).add_done_callback(lambda _: loop.stop())
            loop.run_forever()
            for process in world.processes:
                process.kill()
            while any(process.tasks for process in world.processes):
                loop.call_soon(loop.stop)
                loop.run_forever()
    return world


class Simulation:
    def __init__(self, world, journal, matcher_store):
        self._world, plan = world, world.plan
        self._chain = chain = Chain(world, accounts.build_genesis_state(plan.batcher_version))
        self._nodes = nodes = [Node(world, chain, f"node{index}") for index in range(plan.nodes)]
        self._journal_checker = journal_checker = JournalChecker(world, chain, journal, LostTransactions())
        self._matcher_checker = MatcherChecker(world, chain, matcher_store, journal_checker)
        self._store_hosts = {
            "executor": StoreHost(world, journal, journal_checker),
            "matcher": StoreHost(world, matcher_store, self._matcher_checker),
        }
        service = partial(services.Service, world, nodes=nodes, on_send=journal_checker.on_send)
        executors = [
            service(f"executor{n}", run_service=partial(services.run_executor, plan))
            for n in range(plan.executors)
        ]
        self._client = client = Client(world, executors, journal_checker.on_request)
        client.on_submit = self._matcher_checker.on_submit
        matcher = service("matcher", run_service=partial(services.run_matcher, client))
        self._services = [*executors, matcher] if plan.orders else executors
        self._callers = Callers(world, chain, client, journal_checker)
        self._traders = Traders(world, matcher, self._matcher_checker)
        store_hosts = list(self._store_hosts.values())[: 1 + bool(plan.orders)]
        self._faults = Faults(world, chain, nodes, self._services, store_hosts, client, journal_checker)

    async def open_database(self, url, schema, on_stale=lambda connection, cause: None):
        return await self._store_hosts[url].open(on_stale)

    async def simulate(self):
        world, plan, spawn = self._world, self._world.plan, self._world.external.spawn
        for store_host in self._store_hosts.values():
            await store_host.store.load({})
        for service in self._services:
            spawn(service.supervise())
        world.faults_enabled = True
        tasks = [
            *(
                spawn(self._run_at_random_time(0.3, self._callers.send_random_request))
                for _ in range(plan.calls)
            ),
            *(
                spawn(self._run_at_random_time(0.2, self._traders.place_random_order))
                for _ in range(plan.orders)
            ),
        ]
        world.delayed_tasks += [
            spawn(self._run_at_random_time(0.45, self._faults.inject_random_fault))
            for _ in range(plan.faults)
        ]
        tasks += [
            spawn(self._run_after_rollbacks("executor_store", self._callers.repeat_requests)),
            spawn(self._run_after_rollbacks("matcher_store", self._traders.place_crossing_orders)),
        ]
        while world.loop.now < plan.fault_phase_s:
            await asyncio.sleep(world.rng.uniform(0.3, 1))
            await world.yield_randomly(30)
            self._chain.mine()
        await self._run_recovery_phase(tasks)
        await self._journal_checker.check_final_state()
        self._callers.check_final_state()
        self._matcher_checker.check_final_state()

    async def _run_at_random_time(self, max_fraction, action):
        await asyncio.sleep(self._world.rng.uniform(0, max_fraction * self._world.plan.fault_phase_s))
        await action()

    async def _run_after_rollbacks(self, store, action):
        """Call `action` soon after each rollback of `store`."""
        world, count = self._world, 0
        while world.plan.has_rollbacks and (world.faults_enabled or count < world.rollback_counts[store]):
            await asyncio.sleep(world.rng.uniform(0, 2))
            if count < (count := world.rollback_counts[store]):
                await action()

    async def _run_recovery_phase(self, tasks):
        world = self._world
        world.faults_enabled, world.loop.timer_resolution_s = False, 1.0
        world.record_event("recovery_phase")
        for component in (self._chain, *self._nodes):
            component.clear_faults()
        self._chain.mine(changes=dict.fromkeys(sample_contracts.SWITCHES, 0))
        tasks.append(world.external.spawn(self._resume_executor()))
        world.external.spawn(self._cancel_abandoned_holds())
        world.external.spawn(self._traders.resolve_suspended_orders())
        while unfinished := self._list_unfinished(tasks):
            world.require(
                world.loop.now < world.plan.fault_phase_s + RECOVERY_TIMEOUT_S,
                f"promise 5: {unfinished} never finished",
            )
            world.require(
                world.loop.iteration_count < MAX_ITERATIONS_PER_S * (world.loop.now + 10),
                f"busy loop: {world.loop.iteration_count} iterations",
            )
            await asyncio.sleep(0.5)
            for _ in range(3):
                self._chain.mine()

    async def _resume_executor(self):
        await asyncio.wait(self._world.delayed_tasks)
        if "paused" in self._world.event_kinds:
            await self._world.retry_until_type(lambda: self._client.set_paused(False), wire.Status)
        if self._journal_checker.rolled_back_at is not None:
            await self._callers.settle_new_call()

    async def _cancel_abandoned_holds(self):
        """A hold has no deadline, so the operator cancels those that no caller posts again."""
        while True:
            held_ids = self._journal_checker.list_stale_holds()
            await asyncio.sleep(HOLD_REVIEW_S)
            for id in self._journal_checker.list_stale_holds():
                if id in held_ids:
                    await self._client.cancel(id)

    def _list_unfinished(self, tasks):
        return [
            *self._journal_checker.list_unfinished(),
            *(f"reservation {id}" for id in self._matcher_checker.live_ids),
            *(f"the start of {service.name}" for service in self._services if not service.is_up),
            *("a caller's wait" for task in tasks if not task.done()),
        ]
