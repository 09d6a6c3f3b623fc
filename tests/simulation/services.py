"""Runs the real executor and matcher as processes, and starts them again when they die."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from surefill_executor import startup
from surefill_executor.service import _RestartableExecutor
from surefill_executor.settings import ExecutorSettings
from surefill_infra.alerts import Alerts
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.rpc import Endpoint, Nodes
from surefill_infra.tasks import cancel_tasks, run_with_backoff
from surefill_matcher import service as matcher_service
from surefill_matcher.settings import MatcherSettings
from tests.simulation import venue
from tests.simulation.accounts import SENDER_SECRETS
from tests.simulation.execution import BATCHER
from tests.simulation.node import NodeTransport
from tests.simulation.world import Process

FORCE_RELEASE_S = 2

_VENUE = {
    "rpc_url": [],
    "chain_id": venue.CHAIN_ID,
    "matching_address": venue.MATCHING,
    "trade_module_address": [venue.MODULE],
}


class _Alerts(Alerts):
    def __init__(self, world, name):
        super().__init__(name)
        self._world = world

    def report_bug(self, subject, error):
        self._world.fail_with_exception(f"{self._service}: {subject}", error)


class Service:
    """`run_service(nodes, alerts)` is the service's context manager, and `api` is what it yields."""

    def __init__(self, world, name, nodes, on_send, run_service):
        self._world, self.name, self._nodes, self._on_send, self._run_service = (
            world,
            name,
            nodes,
            on_send,
            run_service,
        )
        self.process = self.api = self.terminated = None

    @property
    def is_up(self):
        return self.api is not None and not self.process.is_dead

    async def supervise(self):
        while True:
            self.process, self.api, self.terminated = Process(self._world, self.name), None, asyncio.Event()
            await asyncio.wait([self.process.spawn(self._run_process())])
            self.process.kill()
            await asyncio.sleep(self._world.rng.choice((0, 0.1, 2)))

    async def _run_process(self):
        world, started_at = self._world, self._world.loop.now
        nodes = Nodes(
            [Endpoint(node.name, NodeTransport(world, node, self._on_send)) for node in self._nodes]
        )
        try:
            async with self._run_service(nodes, _Alerts(world, self.name)) as self.api:
                world.record_event("started", self.name)
                await self.terminated.wait()
                self.api = None
        except (SetupError, Unavailable) as error:
            world.record_event("not_started", self.name, error)
            world.require(
                started_at < world.plan.fault_phase_s + 1,
                f"{self.name} does not start after the faults: {error}",
            )


@contextlib.asynccontextmanager
async def run_executor(plan, nodes, alerts):
    """As `service._serving`, with a dictionary of routes in place of the HTTP application."""
    contracts = f"contracts-{'batched' if plan.batcher_version == 2 else 'direct'}.toml"
    # Constructed, since loading would read this machine's environment.
    settings = ExecutorSettings.model_construct(
        **_VENUE,
        database_url=SecretStr("executor"),
        batcher_address=BATCHER if plan.batcher_version else None,
        contracts_file=Path(__file__).with_name(contracts)
        if plan.has_sample_calls or plan.has_rollbacks
        else None,
        private_key=list(map(SecretStr, SENDER_SECRETS[: plan.keys])),
        confirmations=plan.confirmations,
        fills_never_repeat=plan.fills_never_repeat,
        pending_deadline_s=plan.deadline_s,
        uncertain_after_s=2,
        lower_head_after_s=plan.lower_head_s,
        resend_after_s=plan.resend_s,
        force_release_after_s=FORCE_RELEASE_S,
    )
    running, routes = _RestartableExecutor(await startup.check_setup(settings, nodes), nodes, alerts), {}
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(running.close)
        replace_routes(routes, await running.open())
        reopening = run_with_backoff("store", partial(running.reopen_when_stale, routes), alerts)
        stack.push_async_callback(cancel_tasks, asyncio.create_task(reopening))
        yield routes
        await running.end_waits()


def replace_routes(routes, new):
    routes.update({(route.method, route.path): route for route in new})


def run_matcher(client, nodes, alerts):
    settings = MatcherSettings.model_construct(
        **_VENUE,
        database_url=SecretStr("matcher"),
        markets_file=Path(__file__).with_name("markets.toml"),
    )
    return matcher_service.run_matcher(settings, nodes, client, alerts)
