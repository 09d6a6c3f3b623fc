"""Detects the rollbacks that the store cannot show by itself, and alerts while orders are suspended.

A cleanly closed copy of the store looks current. So the matcher records each start in its store and then in
the executor's journal: a store that lacks a start which the journal has is rolled back.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection

from surefill_executor.interface.client import ExecutorClient, Refused
from surefill_executor.interface.wire import MatcherStart, MatcherStarts, RollbackStatus
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database, Rollback
from surefill_infra.db.leases import Fence, FencedError
from surefill_matcher.read_model import views
from surefill_matcher.store import recovery
from surefill_matcher.store.command_loop import CommandLoop
from surefill_matcher.store.tables import leases

FIRST_CHECK_TIMEOUT_S = 1
RETRY_INTERVAL_S = 0.2
POLL_INTERVAL_S = 5


class RollbackMonitor:
    """One instance per opening of the store."""

    def __init__(self, database: Database, executor: ExecutorClient, alerts: Alerts) -> None:
        self._database, self._executor, self._alerts = database, executor, alerts
        self._start_id = secrets.token_hex(8)
        self.verified = asyncio.Event()
        """Set once the store has been compared with the journal. No match may be posted before that."""
        self._report_rollback(database.rollback)

    async def record_start(self, fence: Fence) -> None:
        """Call before loading the ledger. If the executor does not respond, `poll_journal` retries."""
        await self._database.write(partial(recovery.add_known_starts, ids=[self._start_id]))
        with contextlib.suppress(TimeoutError):
            reply = await asyncio.wait_for(self._fetch_starts(), FIRST_CHECK_TIMEOUT_S)
            if reply and not await self._compare_starts(reply, fence) and reply.is_complete:
                self.verified.set()

    async def poll_journal(self, commands: CommandLoop) -> None:
        """After verification, this keeps the start recorded in a journal that is replaced or restored."""
        await asyncio.sleep(POLL_INTERVAL_S if self.verified.is_set() else RETRY_INTERVAL_S)
        if reply := await self._fetch_starts():
            async with commands.lock_ledger():
                # Even a write with an unknown result leaves the ledger outdated.
                is_outdated = True
                try:
                    is_outdated = await self._compare_starts(reply, commands.fence)
                finally:
                    if is_outdated:
                        commands.stop(FencedError("the ledger must be reloaded"))
            if reply.is_complete and not is_outdated:
                self.verified.set()

    async def update_alert(self, commands: CommandLoop) -> None:
        async with commands.lock_ledger() as ledger:
            status, is_cleared = views.get_rollback_status(ledger), not ledger.rollbacks
        cause = _describe_hold(status) if status else None
        self._alerts.update_alert("store_went_back", "orders", cause)
        if status or is_cleared:
            self._alerts.clear_alert("store_went_back", "store")
        await asyncio.sleep(1)

    async def _fetch_starts(self) -> MatcherStarts | None:
        reply = await self._executor.record_matcher_start(self._start_id)
        cause = f"{reply.status}: {reply.error}" if isinstance(reply, Refused) else None
        self._alerts.update_alert("executor_refuses", "matcher starts", cause)
        return reply if isinstance(reply, MatcherStarts) else None

    async def _compare_starts(self, reply: MatcherStarts, fence: Fence) -> bool:
        """Return whether orders were suspended."""
        ids = [start.id for start in reply.starts]
        if not (unknown_ids := await self._database.read(partial(recovery.find_unknown_starts, ids=ids))):
            return False
        rollback = self._detect_rollback([start for start in reply.starts if start.id in unknown_ids])

        def write(connection: Connection) -> None:
            leases.check_fence(connection, fence)
            recovery.add_known_starts(connection, ids)
            if rollback:
                recovery.suspend_orders(connection, rollback)

        await self._database.write(write)
        self._report_rollback(rollback)
        return rollback is not None

    def _detect_rollback(self, unknown_starts: Sequence[MatcherStart]) -> Rollback | None:
        lost_starts = [start.at for start in unknown_starts if not start.is_gap]
        if self.verified.is_set() or (self._database.rollback and not lost_starts):
            return None
        cause = (
            "the store lacks a start of the matcher that the executor's journal has"
            if lost_starts
            else "the executor's journal was rolled back, and so cannot show that this store was not"
        )
        return Rollback(
            cause=cause,
            is_proven=bool(lost_starts),
            lost_since=min([self._database.previous_commit_at or min(lost_starts, default=0), *lost_starts]),
            detected_at=self._database.now(),
        )

    def _report_rollback(self, rollback: Rollback | None) -> None:
        if rollback:
            self._alerts.raise_alert("store_went_back", "store", rollback.cause)


def _describe_hold(rollback: RollbackStatus) -> str:
    held = (
        f"{rollback.cause}; {rollback.held_count:,} orders are suspended until their owners post them"
        " again or cancel them, or they expire"
    )
    advice = "; if the store lost nothing, run `surefill recover --no-data-loss --matcher`"
    return held if rollback.is_proven else held + advice
