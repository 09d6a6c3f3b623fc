"""The executor as a process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

import structlog
from aiohttp import web

from surefill_executor import startup
from surefill_executor.api import routes as api
from surefill_executor.api.execute import mask_overfill_markers
from surefill_executor.console.routes import ConsoleApi
from surefill_executor.journal.store import Journal
from surefill_executor.monitoring.metrics import Metrics
from surefill_executor.publishing import webhooks
from surefill_executor.sending.kms import KmsSigner
from surefill_executor.settings import ExecutorSettings
from surefill_executor.startup import Setup
from surefill_infra import service
from surefill_infra.alerts import Alerts
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.rpc import Nodes
from surefill_infra.http import HttpRoute, build_application, replace_routes, serve_application
from surefill_infra.tasks import cancel_tasks, run_with_backoff

log = structlog.get_logger()


def main() -> None:
    settings = ExecutorSettings.load()
    service.run_service("executor", settings, lambda alerts: _serve_executor(settings, alerts))


class _RestartableExecutor:
    """Everything that depends on the store. It is rebuilt after a rollback, as at a restart."""

    journal: Journal

    def __init__(self, setup: Setup, nodes: Nodes, alerts: Alerts) -> None:
        self._setup, self._nodes, self._alerts = setup, nodes, alerts
        self._stack = contextlib.AsyncExitStack()

    async def open(self) -> list[HttpRoute]:
        setup, nodes, alerts, enter = self._setup, self._nodes, self._alerts, self._stack.enter_async_context
        executor = await enter(startup.run_executor(setup, nodes, alerts))
        journal, key_leases = executor.journal, executor.key_leases
        senders = await enter(
            webhooks.run_webhook_senders(setup.settings, journal, executor.event_cache, key_leases, alerts)
        )
        metrics = Metrics(journal, executor.monitor, key_leases, nodes, alerts, senders)
        self.journal = journal
        console = ConsoleApi(journal, setup.settings.chain_id)
        return [*api.build_routes(setup, executor), *console.build_routes(), *metrics.build_routes()]

    async def reopen_when_stale(self, app: web.Application) -> None:
        """Rebuild after a store rollback. The socket stays open, and waiting callers receive `timeout`."""
        await self.journal.database.reopen_required.wait()
        await self.end_waits()
        await self.close()
        try:
            replace_routes(app, await self.open())
        except SetupError as error:
            self._alerts.raise_alert("store_down", "store", str(error))
            raise Unavailable(str(error)) from None

    async def end_waits(self) -> None:
        """End every wait as if it had timed out, so that each caller receives the current state."""
        self.journal.feed.close()

    async def close(self) -> None:
        await self._stack.aclose()


@contextlib.asynccontextmanager
async def _serve_executor(settings: ExecutorSettings, alerts: Alerts) -> AsyncIterator[None]:
    nodes = Nodes.from_urls(settings.rpc_url, settings.send_rpc_url)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(nodes.close)
        setup = await startup.check_setup(settings, nodes)
        executor = _RestartableExecutor(setup, nodes, alerts)
        stack.push_async_callback(executor.close)
        app = build_application("executor", await executor.open(), settings, alerts, mask_overfill_markers)
        loops = {"store": partial(executor.reopen_when_stale, app)}
        for address, signer in setup.signers.items():
            if isinstance(signer, KmsSigner):
                loops[f"signer {address}"] = partial(signer.check_health, alerts)
        tasks = [asyncio.create_task(run_with_backoff(name, step, alerts)) for name, step in loops.items()]
        stack.push_async_callback(cancel_tasks, *tasks)
        log.info("sending", way="batched" if setup.batched else "direct", depth=setup.profile.confirmations)
        async with serve_application(app, settings, executor.end_waits):
            yield
