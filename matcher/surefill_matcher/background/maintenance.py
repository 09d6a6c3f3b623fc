"""Periodic tasks: order and backoff expiry, the chain head and anchor, and alerts on the ledger's state."""

import asyncio
from functools import partial

from surefill_infra.alerts import Alerts
from surefill_matcher.api.streams import Streams
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain import cancellation, failures
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.reservations import Stage
from surefill_matcher.store import binding
from surefill_matcher.store.command_loop import CommandLoop

TICK_S = 1.0
BACKOFF_TICK_S = 0.25
ALERT_INTERVAL_S = 2
STUCK_THRESHOLD_S = 300
ANCHOR_INTERVAL_S = 30


class Maintenance:
    def __init__(self, commands: CommandLoop, chain: ChainReader, streams: Streams, alerts: Alerts) -> None:
        self._commands, self._chain, self._streams, self._alerts = commands, chain, streams, alerts
        commands.listeners.append(self._alert_on_corrections)

    async def expire_backoffs(self) -> None:
        await asyncio.sleep(BACKOFF_TICK_S)
        backoffs, now = self._commands.ledger.backoffs, self._chain.now()
        if expired := [
            scope for scope, backoff in backoffs.items() if backoff.started_at + backoff.duration_s <= now
        ]:
            await self._commands.run(partial(failures.end_backoffs, scopes=expired))

    async def process_cancel_backlog(self) -> None:
        """Process expiries, and the bulk cancels that no request waits for."""
        await asyncio.sleep(TICK_S / 2)
        while cancellation.has_cancel_backlog(self._commands.ledger, self._chain.get_clock().horizon):
            await self._commands.process_cancel_backlog()

    async def poll_head(self) -> None:
        await asyncio.sleep(TICK_S)
        await self._chain.fetch_head()

    async def advance_anchor(self) -> None:
        await asyncio.sleep(ANCHOR_INTERVAL_S)
        await binding.advance_anchor(self._commands.database, self._chain)

    async def prune_and_update_alerts(self) -> None:
        await asyncio.sleep(ALERT_INTERVAL_S)
        self._streams.prune_idle()
        async with self._commands.lock_ledger() as ledger:
            now = self._chain.get_clock().wall
            ledger.spent_digests = {
                digest: expiry for digest, expiry in ledger.spent_digests.items() if expiry >= now
            }
            reserved = [r for r in ledger.reservations.values() if r.stage is Stage.RESERVED]
            orphaned_count = sum(r.epoch != ledger.journal.epoch for r in reserved)
            stuck_count = sum(now - r.created_at > STUCK_THRESHOLD_S for r in reserved)
            parked_count = ledger.backoffs.count_parked_pairs()
        for name, count, cause in (
            (
                "reservation_orphaned",
                orphaned_count,
                "reservations need a key of the lost journal, which the executor lacks",
            ),
            ("reservation_stuck", stuck_count, f"reservations have been open for over {STUCK_THRESHOLD_S} s"),
            ("pair_parked", parked_count, "pairs of orders keep failing, and no probe reproduces it"),
        ):
            self._alerts.update_alert(name, "books", f"{count} {cause}" if count else None)

    def _alert_on_corrections(self, ledger: Ledger) -> None:
        for entry in ledger.changes.audit:
            if entry.kind in ("taken_back", "booked_late"):
                self._alerts.raise_alert(
                    "books_corrected", "books", f"{entry.kind}; /v1/audit/log has each case"
                )
