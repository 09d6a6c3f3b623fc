"""Raises `stalled`, with the known cause, when the queue or a key makes no progress."""

import asyncio
import time
from collections.abc import Hashable

from sqlalchemy import Connection

from surefill_executor.journal import queries, rows, tables
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_leases import KeyLeases
from surefill_infra.alerts import Alerts
from surefill_infra.evm.follower import Follower

_QUEUE_SUBJECT = "queue"


class StallDetector:
    def __init__(
        self,
        journal: Journal,
        gate: SigningGate,
        follower: Follower,
        key_leases: KeyLeases,
        alerts: Alerts,
        stalled_after_s: float,
    ) -> None:
        self._journal, self._gate, self._follower = journal, gate, follower
        self._key_leases, self._alerts, self._stalled_after_s = key_leases, alerts, stalled_after_s
        self._progress_by_subject: dict[str, tuple[Hashable, float]] = {}
        """For the queue and for each key: a marker of its oldest item, and when that marker last changed."""

    async def step(self) -> None:
        await asyncio.sleep(min(2, self._stalled_after_s / 4))
        oldest_seq, block_cause, lowest_nonces = await self._journal.read(self._read_queue_state)
        keys, view = [worker.key for worker in self._key_leases.workers.values()], self._follower.view
        causes = [key.blocked_by or key.queue_cause for key in keys]
        outage = None if view else "no node is answering"
        cause = (
            block_cause or outage or next(filter(None, causes), "no key has capacity for another transaction")
        )
        progress: dict[str, tuple[Hashable, str]] = {}
        if oldest_seq and self._key_leases.is_leader:
            progress[_QUEUE_SUBJECT] = (
                oldest_seq,
                f"the oldest queued settlement has not been signed: {cause}",
            )
        for key in keys:
            if (nonce := lowest_nonces.get(key.address)) is None:
                continue
            marker: Hashable = nonce
            cause = outage or key.send_cause or key.pending_cause or "it does not mine"
            if key.awaits_confirmation and view:
                # While it waits for confirmations, each new block counts as progress.
                marker = nonce, view.head.number
                cause = "no blocks come to give it the depth of CONFIRMATIONS"
            progress[key.address] = marker, f"its transaction at nonce {nonce} has not ended: {cause}"
        self._update_alerts(progress)

    def _read_queue_state(self, connection: Connection) -> tuple[int | None, str | None, dict[str, int]]:
        leases = tables.leases.read_holders(connection, self._journal.now())
        block_cause = self._gate.find_block_cause(rows.read_header(connection), leases)
        return (
            queries.find_oldest_queued_seq(connection),
            block_cause,
            queries.read_lowest_open_nonces(connection),
        )

    def _update_alerts(self, progress: dict[str, tuple[Hashable, str]]) -> None:
        now = time.monotonic()
        for subject in self._progress_by_subject.keys() - progress.keys():
            del self._progress_by_subject[subject]
            self._alerts.clear_alert("stalled", subject)
        for subject, (marker, cause) in progress.items():
            if self._progress_by_subject.get(subject, (None,))[0] != marker:
                self._progress_by_subject[subject] = marker, now
            is_stalled = now - self._progress_by_subject[subject][1] > self._stalled_after_s
            self._alerts.update_alert("stalled", subject, cause if is_stalled else None)
