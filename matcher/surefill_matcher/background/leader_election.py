"""Acquires the lease, loads the ledger and runs the active matcher's tasks; otherwise acts as standby."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import structlog
from sqlalchemy import Connection, Row, select

from surefill_executor.interface.client import ExecutorClient
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database, Rollback, StoreError
from surefill_infra.db.leases import RENEW_INTERVAL_S, TERM_S, Fence, FencedError
from surefill_infra.errors import SetupError
from surefill_infra.tasks import cancel_tasks, run_with_backoff
from surefill_matcher.api import disconnects
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.background.candle_writer import CandleWriter
from surefill_matcher.background.maintenance import Maintenance
from surefill_matcher.background.rollback_monitor import RollbackMonitor
from surefill_matcher.domain import market_changes, trading
from surefill_matcher.domain.errors import RejectionError
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.risk.risk_manager import RiskManager
from surefill_matcher.settings import MatcherSettings
from surefill_matcher.settlement.sync import SettlementSync
from surefill_matcher.store import loading, recovery
from surefill_matcher.store.command_loop import CommandLoop
from surefill_matcher.store.tables import leases

log = structlog.get_logger()

LEASE = "active"


class LeaderElection:
    def __init__(
        self,
        settings: MatcherSettings,
        exchange: Exchange,
        executor: ExecutorClient,
        alerts: Alerts,
        open_store: Callable[[], Awaitable[Database]],
    ) -> None:
        self._settings, self._exchange, self._executor, self._alerts = settings, exchange, executor, alerts
        self._open_store, self._holder = open_store, uuid.uuid4().hex
        self._decoder = settings.load_error_decoder()
        self._tasks: list[asyncio.Task[None]] = []
        self._attach_store()

    @property
    def _database(self) -> Database:
        return self._exchange.database

    async def try_to_activate(self) -> None:
        if self._database.reopen_required.is_set():
            await self._database.close()
            self._exchange.database = await self._open_store()
            self._attach_store()
        if not self._database.shared:
            await self._database.write(leases.release_leases)
        if (fence := await self._database.write(self._try_take_over)) is None:
            return
        chain = self._exchange.chain
        ledger = Ledger(self._settings.build_rules(), self._exchange.markets, chain.get_clock())
        commands = CommandLoop(self._database, fence, ledger, chain.get_clock)
        try:
            # The renewals are also the heartbeat by which a store detects that it is a stale copy.
            renew = partial(self._renew_lease, commands, fence)
            self._tasks.append(asyncio.create_task(run_with_backoff("lease", renew, self._alerts)))
            await self._rollback_monitor.record_start(fence)
            await loading.load_ledger(ledger, self._database)
            await self._activate(commands)
        except BaseException:
            await self.step_down()
            raise

    async def step(self) -> None:
        """If active, wait until leadership is lost. Otherwise try once to become active."""
        if (commands := self._exchange.commands) is None:
            try:
                await self.try_to_activate()
            except SetupError as error:
                self._alerts.raise_alert("cannot_take_over", "matcher", str(error))
            finally:
                self._alerts.update_alert("store_failing", "store", self._database.failure)
            if self._exchange.commands is None:
                await asyncio.sleep(RENEW_INTERVAL_S)
            return
        cause = await asyncio.shield(commands.stopped)
        await self.step_down()
        log.warning("stood_down", cause=type(cause).__name__)
        if not isinstance(cause, FencedError):
            raise cause

    async def step_down(self) -> None:
        commands, self._exchange.commands = self._exchange.commands, None
        if commands:
            commands.stop(FencedError(LEASE))
        self._exchange.streams.close("this matcher is no longer active")
        tasks, self._tasks = self._tasks, []
        await cancel_tasks(*tasks)
        if commands:
            await commands.wait_for_commit()

    async def release_leadership(self) -> None:
        """Release the lease, so that a standby need not wait for it to expire."""
        await self.step_down()
        with contextlib.suppress(StoreError):
            await self._database.write(partial(leases.release_leases, holder=self._holder))

    async def _activate(self, commands: CommandLoop) -> None:
        exchange, executor, alerts = self._exchange, self._executor, self._alerts
        _check_markets(commands.ledger)
        risk_manager = RiskManager(commands, exchange.chain, executor, alerts, self._decoder)
        sync = SettlementSync(commands, executor, risk_manager.limiter, alerts, self._settings.chain_id)
        maintenance = Maintenance(commands, exchange.chain, exchange.streams, alerts)
        candles = CandleWriter(commands)
        exchange.streams.books.load_books(commands.ledger)
        commands.listeners.append(exchange.streams.publish_changes)
        await disconnects.execute_stored_cancels(commands)
        await commands.run(_reopen_markets)
        monitor = self._rollback_monitor

        async def post_once_verified() -> None:
            await monitor.verified.wait()
            await sync.post_reservations()

        async def poll_journal() -> None:
            await monitor.poll_journal(commands)

        async def update_rollback_alert() -> None:
            await monitor.update_alert(commands)

        steps = (
            post_once_verified,
            sync.follow_events,
            sync.sweep_reservations,
            poll_journal,
            update_rollback_alert,
        )
        for step in (
            *steps,
            *risk_manager.steps,
            candles.step,
            maintenance.expire_backoffs,
            maintenance.process_cancel_backlog,
            maintenance.poll_head,
            maintenance.advance_anchor,
            maintenance.prune_and_update_alerts,
        ):
            self._tasks.append(asyncio.create_task(run_with_backoff(step.__qualname__, step, alerts)))
        exchange.commands, exchange.risk_manager = commands, risk_manager
        log.info(
            "active",
            open_orders=commands.ledger.live_order_count,
            reservations=len(commands.ledger.reservations),
        )

    def _attach_store(self) -> None:
        self._rollback_monitor = RollbackMonitor(self._database, self._executor, self._alerts)
        self._unverified_lease: tuple[Row[Any], float] | None = None
        """Another matcher's lease when the database server changed, and the time of that change."""
        self._database.on_server_change = self._record_server_change

    def _record_server_change(self, connection: Connection) -> None:
        lease = connection.execute(select(leases.table)).first()
        if lease and lease.holder != self._holder and lease.expires_at:
            self._unverified_lease = lease, self._database.now()

    def _try_take_over(self, connection: Connection) -> Fence | None:
        """After a failover only the active matcher can tell whether its last commits survived."""
        if self._unverified_lease:
            (lease, changed_at), now = self._unverified_lease, self._database.now()
            if connection.execute(select(leases.table)).first() == lease:
                if now < changed_at + TERM_S:
                    return None
                cause = "the database server changed, and the active matcher did not return to it"
                lost_since = lease.expires_at - TERM_S
                rollback = Rollback(cause=cause, is_proven=False, lost_since=lost_since, detected_at=now)
                recovery.suspend_orders(connection, rollback)
        return self._acquire_lease(connection)

    def _acquire_lease(self, connection: Connection) -> Fence | None:
        return leases.acquire_leases(connection, [LEASE], self._holder, self._database.now()).get(LEASE)

    async def _renew_lease(self, commands: CommandLoop, fence: Fence) -> None:
        await asyncio.sleep(RENEW_INTERVAL_S)
        try:
            if await self._database.write(self._acquire_lease) != fence:
                commands.stop(FencedError(LEASE))
        except StoreError as error:
            # Another matcher may be taking over, in which case this one's book is stale.
            commands.stop(error)


def _check_markets(ledger: Ledger) -> None:
    try:
        market_changes.check_orders_listed(ledger, ledger.markets)
    except RejectionError as rejection:
        raise SetupError(f"MARKETS_FILE: {rejection}") from None


def _reopen_markets(ledger: Ledger) -> None:
    """Backoffs are not stored, so the orders that they skipped are matched now."""
    market_changes.cancel_closed_market_orders(ledger)
    for symbol in list(ledger.books):
        trading.uncross_book(ledger, symbol)
