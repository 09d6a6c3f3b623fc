"""One chaos run: rounds of load and faults, then a recovery phase, then the audit."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from random import Random

import aiohttp
import pytest

from surefill.devnet import devnet
from tests.chaos import proxy_faults, rollbacks
from tests.chaos.audit import Audit
from tests.chaos.callers import Callers
from tests.chaos.traders import Traders
from tests.support.chain import FINALITY_BLOCKS
from tests.support.clock import SteppedClock
from tests.support.cluster import Cluster
from tests.support.service import OPERATOR_HEADERS, EarlyExitError
from tests.support.waiting import wait_until

BLOCK_TIME_S = {"anvil": 0.4, "geth": 1}
"""Shorter block times would put geth's timestamps ahead of the clock."""
MAX_REORG_DEPTH = 12
ROUND_TIMEOUT_S = 8
"""How long a round waits for earlier requests to drain."""
RECOVERY_TIMEOUT_S = 300
"""How long requests have to finish after the last fault. A correct run ends sooner."""
PENDING_DEADLINE_S = 45
"""After this long the executor cancels a transaction that has not mined."""


async def run_chaos(profile, directory, postgres=None, log=print):
    """Run `profile`, and return the audit and the number of faults of each kind."""
    files = (f"sqlite:///{directory}/store-{index}.db" for index in itertools.count())
    create_store = postgres.create_database if profile.is_clustered else files.__next__
    with devnet(directory, node=profile.node, anvil_args=["--prune-history=256"]) as net:
        async with Cluster(directory, net, batched=profile.batched, create_store=create_store) as cluster:
            chaos = ChaosRun(profile, cluster, postgres, log)
            async with AsyncExitStack() as background:
                await chaos.set_up(background)
                await chaos.run_fault_rounds()
                return await chaos.recover_and_audit(), chaos.fault_counts


class ChaosRun:
    def __init__(self, profile, cluster, postgres, log):
        self.profile, self.cluster, self.postgres, self.log = profile, cluster, postgres, log
        # The plan has its own generator, so that the seed fixes it regardless of message interleaving.
        self.plan, self.rng = Random(profile.seed), Random(f"{profile.seed} chance")
        self.fault_counts = Counter()
        self.chain_lock = asyncio.Lock()
        self.rollbacks, self.clocks = rollbacks.schedule_rollbacks(self.plan, profile), {}

    async def set_up(self, background):
        profile, cluster, net = self.profile, self.cluster, self.cluster.net
        self.nodes = [await cluster.start_node_proxy() for _ in range(profile.executors)]
        shared = {
            "DATABASE_URL": cluster.create_store(),
            "PRIVATE_KEY": ",".join(net.executor_keys[: profile.keys]),
            "PENDING_DEADLINE_S": PENDING_DEADLINE_S,
        }
        self.executors = [
            await cluster.add_executor(start=False, calls=True, RPC_URL=node.url, **shared)
            for node in self.nodes
        ]
        self.gateway = await cluster.start_http_proxy(self.executors[0].url)
        matcher_settings = {"DATABASE_URL": cluster.create_store(), "RPC_URL": self.nodes[-1].url}
        matchers = [
            await cluster.add_matcher(self.gateway.url, start=False, **matcher_settings)
            for _ in range(profile.matchers)
        ]
        self._install_fake_clocks()
        await asyncio.gather(*(executor.start() for executor in self.executors))
        await asyncio.gather(*(matcher.start() for matcher in matchers))
        self.callers = Callers(cluster.request_factory, self.executors[0].session, self.gateway.url, self.rng)
        self.traders = Traders(net, matchers)
        self.call_node = self.nodes[0].call_upstream
        background.enter_context(net.stalled())
        await self._mine_blocks(MAX_REORG_DEPTH)  # No reorg may reach the deployment.
        self.background_tasks = [
            asyncio.create_task(self._mine_continuously()),
            asyncio.create_task(self._balance_load()),
        ]
        background.push_async_callback(self._stop_tasks)
        for rollback in self.rollbacks:
            background.callback(rollback.close)

    async def run_fault_rounds(self):
        profile, plan, started_count = self.profile, self.plan, 0
        for round in range(1, profile.kills + 1):
            count = profile.settlements * round // profile.kills - started_count
            started_count += count
            await self._replace_proxy_faults(Random(plan.random()))
            self.callers.start_requests(count // 2)
            self.traders.start_orders(count - count // 2)
            await asyncio.sleep(plan.uniform(0.1, 1.5))
            for rollback in self.rollbacks:
                if round == rollback.backup_round:
                    await self._take_backup(rollback)
                if round == rollback.round:
                    await self._apply_rollback(rollback)
            if self.clocks and (round == 1 or plan.random() < 0.25):
                await self._step_clock(plan.choice(self.cluster.services), plan.choice((3600, -3600)))
            if profile.is_clustered and round == (profile.kills + 1) // 2:
                await asyncio.to_thread(self.postgres.restart)
                self.fault_counts["postgres restarts"] += 1
            if profile.is_clustered and plan.random() < 0.25:
                self.background_tasks.append(
                    asyncio.create_task(
                        self._suspend_service(plan.choice(self.cluster.services), plan.uniform(2, 9))
                    )
                )
            reorg = plan.random() < 0.4
            await self._kill_and_restart(
                plan.choice(self.executors + self.cluster.services), reorg, plan.random() < 0.5
            )
            await self._drain_requests(max_waiting=count)
            self.log(
                f"round {round}/{profile.kills}: {started_count} sent, {self.callers.waiting_count} waiting"
            )

    async def recover_and_audit(self):
        for proxy in (*self.nodes, self.gateway):
            proxy.clear_rules()
        deadline = time.monotonic() + RECOVERY_TIMEOUT_S
        await self._wait_for_tasks(
            self.callers.tasks + self.traders.tasks + self.background_tasks[2:], deadline
        )
        self.callers.repeat_requests()
        await self._wait_for_tasks(self.callers.tasks, deadline)
        while True:
            await self.traders.resolve_suspended_orders()
            with suppress(AssertionError):
                await wait_until(self._is_idle, timeout_s=max(0, deadline - time.monotonic()))
            async with self.chain_lock:
                await self._mine_blocks(FINALITY_BLOCKS)
            with suppress(AssertionError):
                await wait_until(self._is_final, timeout_s=20)
            audit = Audit(self.cluster.net, self.nodes[0])
            await audit.check_executor(self.executors[0], self.callers.tracked_requests)
            await audit.check_matcher(self.traders)
            if not audit.violations or time.monotonic() > deadline:
                break
            self.log(f"violations remain: { {name: ids[:3] for name, ids in audit.violations.items()} }")
            await asyncio.sleep(2)
        for service in self.cluster.services:
            assert service.process.poll() is None, f"{service.command} exited: see {service.log_file}"
            assert "Traceback" not in service.log, (
                f"{service.command} logged a traceback: see {service.log_file}"
            )
        return audit

    async def _wait_for_tasks(self, tasks, deadline):
        """Wait for `tasks` while mining quickly, since callers of failed requests wait for finality."""
        while (pending := [task for task in tasks if not task.done()]) and time.monotonic() < deadline:
            await asyncio.wait(pending, timeout=2)
            async with self.chain_lock:
                await self._mine_blocks(FINALITY_BLOCKS // 8)
        await asyncio.gather(*(task for task in tasks if task.done()))

    async def _replace_proxy_faults(self, random):
        head = await self._fetch_head_number()
        proxy_faults.replace_faults(random, self.nodes, self.gateway, head, self.fault_counts)

    async def _replace_proxy_faults_until(self, condition):
        """Replace the proxy faults until `condition` holds, since some faults block all progress."""
        for _ in range(RECOVERY_TIMEOUT_S // ROUND_TIMEOUT_S):
            await self._replace_proxy_faults(self.rng)
            with suppress(AssertionError):
                return await wait_until(condition, timeout_s=ROUND_TIMEOUT_S)
        raise AssertionError(f"{condition.__name__} is still false after {RECOVERY_TIMEOUT_S} s")

    async def _take_backup(self, rollback):
        """Take a backup that holds an order which is cancelled afterwards."""
        id = await self.traders.place_resting_order()
        await rollback.take_backup(self.cluster.services, self.postgres)
        await self.traders.cancel_order(id)
        self.callers.start_requests(4)
        self.traders.start_orders(4)
        await asyncio.sleep(self.plan.uniform(0.1, 1.5))

    async def _apply_rollback(self, rollback):
        killed = await rollback.apply_rollback(self.cluster.services, self.postgres)
        self.traders.rollback_count += "matcher" in rollback.commands
        self.fault_counts[rollback.name] += 1
        for service in killed:
            await self._start_service(service)
        await self._replace_proxy_faults_until(self._has_read_history)
        self.callers.start_requests(4)
        self.traders.start_orders(4)

    async def _has_read_history(self):
        """Check with a write, since only a write makes the executor detect a rollback."""
        with suppress(aiohttp.ClientError, TimeoutError):
            reply = await self.executors[0].post("/v1/resume", headers=OPERATOR_HEADERS)
            return reply.status == 200 and not reply["history_unread"]

    def _install_fake_clocks(self):
        try:
            self.clocks = {service: SteppedClock(service.directory) for service in self.cluster.services}
        except pytest.skip.Exception:
            self.log("faketime is not installed; skipping clock steps")
        for service, clock in self.clocks.items():
            # Reading the file at every call would slow a service down several times.
            service.settings |= clock.settings | {"FAKETIME_NO_CACHE": None, "FAKETIME_CACHE_DURATION": 1}

    async def _step_clock(self, service, offset_s):
        self.clocks[service].step(offset_s)
        self.fault_counts["clock steps"] += 1
        await asyncio.sleep(2)
        self.clocks[service].step(0)

    async def _kill_and_restart(self, service, reorg, while_down):
        service.kill()
        self.fault_counts[f"{service.command} SIGKILLs"] += 1
        if reorg and while_down:
            await self._reorg_chain()
        await self._start_service(service)
        if reorg and not while_down:
            await self._reorg_chain()

    async def _start_service(self, service):
        for tries_left in reversed(range(10)):
            try:
                await service.start()
                return
            except EarlyExitError:  # The service may exit while it cannot verify its node.
                if not tries_left:
                    raise
                self.fault_counts["failed starts"] += 1
                await self._replace_proxy_faults(self.rng)

    async def _reorg_chain(self):
        """Reorg out the last block with a transaction, at most `MAX_REORG_DEPTH` blocks deep."""
        async with self.chain_lock:
            head = await self._fetch_head_number()
            for depth in range(1, MAX_REORG_DEPTH + 1):
                if int(
                    await self.call_node("eth_getBlockTransactionCountByNumber", hex(head - depth + 1)), 16
                ):
                    break
            if producer := self.cluster.net.producer:
                await asyncio.to_thread(producer.reorg, depth)
            else:
                await self.call_node("anvil_reorg", depth, [])
        self.fault_counts["reorgs"] += 1

    async def _suspend_service(self, service, duration_s):
        service.suspend_process()
        self.fault_counts["SIGSTOPs"] += 1
        await asyncio.sleep(duration_s)
        service.resume_process()

    async def _drain_requests(self, max_waiting):
        """Wait until at most `max_waiting` callers wait, so that requests finish during the faults."""
        deadline = time.monotonic() + ROUND_TIMEOUT_S
        while self.callers.waiting_count > max_waiting and time.monotonic() < deadline:
            await asyncio.sleep(1)
            await self._replace_proxy_faults(self.rng)
        for proxy in self.nodes:
            proxy.calls.clear()
        self.gateway.requests.clear()

    async def _is_idle(self):
        with suppress(aiohttp.ClientError):
            return not any((await self.executors[0].get_status())["open"].values())

    async def _is_final(self):
        newest = await self.executors[0].get("/v1/settlements", order="newest")
        return all(settlement["final"] for settlement in newest["settlements"])

    async def _fetch_head_number(self):
        return int(await self.call_node("eth_blockNumber"), 16)

    async def _mine_continuously(self):
        while True:
            async with self.chain_lock:
                await self._mine_blocks(1)
            await asyncio.sleep(BLOCK_TIME_S[self.profile.node])

    async def _mine_blocks(self, count):
        for _ in range(count):
            await asyncio.to_thread(self.cluster.net.mine)

    async def _balance_load(self):
        for executor in itertools.cycle(self.executors):
            self.gateway.upstream = executor.url
            await asyncio.sleep(0.05)

    async def _stop_tasks(self):
        tasks = [*self.background_tasks, *self.callers.tasks, *self.traders.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
