"""Alerts for as long as settlements are held after a rollback, and rejects those that expire."""

import asyncio

from surefill_executor.journal import holds, queries, rows
from surefill_executor.journal.store import Journal
from surefill_infra.alerts import Alerts
from surefill_infra.evm.follower import Follower


class StaleHoldMonitor:
    def __init__(self, journal: Journal, follower: Follower, alerts: Alerts) -> None:
        self._journal, self._follower, self._alerts = journal, follower, alerts
        self._cause: str | None = None

    async def step(self) -> None:
        header = await self._journal.read(rows.read_header)
        cause, is_proven = header.rollback_cause, header.rollback_is_proven
        held_count = await self._journal.read(queries.count_held_as_stale) if cause else 0
        if is_proven:
            self._alerts.raise_alert("store_went_back", "store", f"the journal was rolled back: {cause}")
        problem = describe_holds(cause, is_proven, held_count) if cause and held_count else None
        if cause != self._cause:
            self._cause = cause
            self._alerts.clear_alert("store_went_back", "journal")
        self._alerts.update_alert("store_went_back", "journal", problem)
        view = self._follower.view
        if view and cause and not header.history_unread:
            is_due = await self._journal.read(holds.is_update_due, view.head.timestamp)
            if is_due:
                await self._journal.write(holds.update_holds, view.head.timestamp)
        await asyncio.sleep(1)


def describe_holds(cause: str, is_proven: bool, held_count: int) -> str:
    """Return the alert text: the rollback's cause, the number of held settlements, and the remedy."""
    summary = (
        f"the journal {'was' if is_proven else 'may have been'} rolled back: {cause}."
        f" {held_count} unsigned settlements are held, because a cancel of them may have been lost."
        " Post again each one that is still required, and cancel the others"
    )
    return (
        summary if is_proven else f"{summary}. If nothing was restored, run `surefill recover --no-data-loss`"
    )
