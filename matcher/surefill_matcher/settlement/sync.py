"""Posts reservations to the executor, and applies the statuses that it returns.

Events are the fast path. As a fallback, a sweep reposts open reservations, which also returns their status.
Every request has the newest stored position, so a journal that could have lost an id rejects it. A gateway
may drop that header, so the position in each response is checked too.
"""

import asyncio
import contextlib
import heapq
import time
from functools import partial
from typing import NoReturn

from surefill_executor.interface.client import ExecutorClient, Refused, Unknown
from surefill_executor.interface.wire import (
    MAX_LOOKUP_IDS,
    Event,
    Lookup,
    SettlementRequest,
    SettlementStatus,
    State,
    Status,
)
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.tasks import Wakeup
from surefill_matcher.domain import outcomes, rollbacks
from surefill_matcher.domain.ledger import JournalCursor, Ledger
from surefill_matcher.domain.reservations import Reservation, Stage
from surefill_matcher.risk.in_flight_limiter import InFlightLimiter
from surefill_matcher.settlement import updates
from surefill_matcher.store.command_loop import CommandLoop

MAX_SWEEP_ITEMS = 200
SWEEP_INTERVAL_S = 2
TERMINAL_SWEEP_INTERVAL_S = 30
UNREACHABLE_ALERT_S = 30

_JOURNAL_LOST = Refused(412, "its journal was replaced, or restored from a back-up")


class SettlementSync:
    def __init__(
        self,
        commands: CommandLoop,
        executor: ExecutorClient,
        limiter: InFlightLimiter,
        alerts: Alerts,
        chain_id: int,
    ) -> None:
        self._chain_id, self._limiter = chain_id, limiter
        self._commands, self._executor, self._alerts = commands, executor, alerts
        self._to_post = dict.fromkeys(r.id for r in commands.ledger.reservations.values() if _is_open(r))
        self._over_limit: dict[str, None] = {}
        """Ids of reservations that wait for an in-flight one to finish."""
        self._wakeup = Wakeup()
        self._unreachable_since: float | None = time.monotonic()
        self._is_streaming = False
        self._swept_at: dict[str, float] = {}
        self._terminal_swept_at = time.monotonic()
        commands.listeners.append(self._on_commit)

    async def post_reservations(self) -> None:
        if not self._to_post:
            await self._wakeup.wait(60)
            return
        if self._unreachable_since is not None or self._commands.ledger.journal.position is None:
            # A reservation that is not sent during an outage stays provably unsent, for any journal.
            await self._sync_executor_position()
        to_post, to_withdraw = await self._plan_next_batch()
        async with self._commands.lock_ledger() as ledger:
            if (journal := ledger.journal).position is None:
                return
            batch = self._dequeue_batch(ledger, to_post)
            unsent_ids = ledger.unsent.intersection(batch)
            ledger.unsent -= unsent_ids
        if batch:
            await self._submit_batch(batch, unsent_ids, journal)
        if to_withdraw:
            await self._withdraw_reservations(to_withdraw[:MAX_LOOKUP_IDS], journal)

    async def follow_events(self) -> None:
        if self._commands.ledger.journal.position is None:
            await self._sync_executor_position()
        async with self._commands.lock_ledger() as ledger:
            journal = ledger.journal
        if journal.position is None:
            return
        stream = self._executor.events(journal.cursor, position=journal.position)
        try:
            async with contextlib.aclosing(stream):
                async for item in stream:
                    await self._handle_stream_item(item, journal)
                    if ledger.journal.epoch != journal.epoch:
                        return
        finally:
            self._is_streaming = False

    async def sweep_reservations(self) -> None:
        await asyncio.sleep(SWEEP_INTERVAL_S)
        ledger, now = self._commands.ledger, self._commands.clock().wall
        current = [r for r in ledger.reservations.values() if r.epoch == ledger.journal.epoch]
        self._swept_at = {r.id: self._swept_at.get(r.id, r.created_at) for r in current}
        due = [r for r in current if r.created_at < now - SWEEP_INTERVAL_S] if self._is_streaming else current
        has_orphans = len(current) < len(ledger.reservations)
        swept_ids = [*ledger.reposts, *self._select_least_recently_swept([r.id for r in due if _is_open(r)])]
        if not self._is_streaming or time.monotonic() - self._terminal_swept_at > TERMINAL_SWEEP_INTERVAL_S:
            self._terminal_swept_at = time.monotonic()
            swept_ids += self._select_least_recently_swept([r.id for r in due if not _is_open(r)])
        if swept_ids or has_orphans or self._unreachable_since is not None:
            # A journal that lost these ids would settle them again before its response showed the loss.
            await self._sync_executor_position()
        self._swept_at.update(dict.fromkeys(swept_ids, now))
        self._to_post.update(dict.fromkeys(swept_ids))
        self._wakeup.set()

    def _select_least_recently_swept(self, ids: list[str]) -> list[str]:
        """Select at most `MAX_SWEEP_ITEMS`, so that polling does not lengthen a long backlog."""
        return heapq.nsmallest(MAX_SWEEP_ITEMS, ids, key=self._swept_at.__getitem__)

    async def _plan_next_batch(self) -> tuple[list[str], list[str]]:
        """Return the ids to post and the ids to withdraw. They stay in the queue until that is done."""
        async with self._commands.lock_ledger() as ledger:
            to_post, to_withdraw, unsent = [], [], []
            for id in updates.select_batch(ledger, self._to_post):
                if not _is_in_current_epoch(ledger, id):
                    del self._to_post[id]
                elif id in ledger.unsent:
                    unsent.append(ledger.reservations[id])
                elif _may_be_posted(ledger.reservations[id]):
                    to_post.append(id)
                else:
                    to_withdraw.append(id)
        allowed_ids, rejected_ids, deferred_ids = (
            await self._limiter.partition_reservations(unsent) if unsent else ([], [], [])
        )
        for id in deferred_ids:
            self._over_limit[id] = self._to_post.pop(id, None)
        return to_post + allowed_ids, to_withdraw + rejected_ids

    def _dequeue_batch(self, ledger: Ledger, ids: list[str]) -> dict[str, SettlementRequest]:
        batch = {}
        for id in ids:
            self._to_post.pop(id, None)
            if _is_in_current_epoch(ledger, id):
                ledger.reposts.discard(id)
                batch[id] = updates.build_request(ledger.reservations[id], ledger.orders)
        return batch

    async def _submit_batch(
        self, batch: dict[str, SettlementRequest], unsent_ids: set[str], journal: JournalCursor
    ) -> None:
        """`unsent_ids` are the ids in `batch` that no executor had received before."""
        response = await self._executor.submit(list(batch.values()), position=journal.position)
        if isinstance(response, Refused | Unknown):
            self._to_post = dict.fromkeys([*batch, *self._to_post])
            if isinstance(response, Refused):
                self._commands.ledger.unsent |= unsent_ids
                for index, id in enumerate(batch):
                    if response.field and response.field.startswith(f"settlements[{index}]"):
                        self._alerts.raise_alert("match_refused", "executor", response.error)
                        self._commands.ledger.unsent.discard(id)
                        await self._cancel_settlement(id, journal)
                        return
            await self._raise_failure(response, journal)
        await self._check_position(response.position, journal)
        self._alerts.clear_alert("executor_refuses", "executor")
        apply_response = partial(
            updates.apply_response, statuses=response.settlements, position=response.position
        )
        await self._commands.run(partial(apply_response, epoch=journal.epoch))

    async def _handle_stream_item(
        self, item: list[Event] | Refused | Unknown, journal: JournalCursor
    ) -> None:
        if isinstance(item, list):
            await self._check_position(item[-1].position, journal, may_lag=True)
            self._is_streaming = True
            await self._commands.run(partial(updates.apply_events, epoch=journal.epoch, events=item))
        elif isinstance(item, Refused) and item.status == 410:
            # The sweep recovers the statuses from the pruned events.
            await self._sync_executor_position(skip_ahead=True)
            raise Unavailable(item.error)
        else:
            await self._raise_failure(item, journal)

    def _on_commit(self, ledger: Ledger) -> None:
        self._to_post.update((id, None) for id in ledger.changes.reservations if id in ledger.unsent)
        if self._over_limit and any(ledger.changes.reservations.values()):
            self._to_post, self._over_limit = self._over_limit | self._to_post, {}
        if self._to_post:
            self._wakeup.set()

    async def _sync_executor_position(self, *, skip_ahead: bool = False) -> None:
        journal = self._commands.ledger.journal
        if not isinstance(status := await self._executor.status(), Status):
            await self._raise_failure(status, journal)
        if status.chain_id != (chain_id := self._chain_id):
            await self._raise_failure(
                Refused(400, f"it is on chain {status.chain_id}, not {chain_id}"), journal
            )
        await self._check_position(status.position, journal)

        def apply_status(ledger: Ledger) -> None:
            if skip_ahead or ledger.journal.position is None:
                updates.attach_journal(ledger, journal.epoch, status.position)
            if ledger.journal.epoch == journal.epoch:
                outcomes.adopt_orphans(ledger, frozenset(key.address for key in status.keys))

        await self._commands.run(apply_status)

    async def _withdraw_reservations(self, ids: list[str], journal: JournalCursor) -> None:
        """Look up reservations that must not be posted, and cancel those that would otherwise stay open."""
        ledger = self._commands.ledger
        to_cancel = [id for id in ids if id in ledger.unsent]
        if sent_ids := [id for id in ids if id not in ledger.unsent]:
            if not isinstance(
                lookup := await self._executor.look_up(sent_ids, position=journal.position), Lookup
            ):
                await self._raise_failure(lookup, journal)
            await self._check_position(lookup.position, journal)
            apply_response = partial(
                updates.apply_response, statuses=lookup.settlements, position=lookup.position
            )
            await self._commands.run(partial(apply_response, epoch=journal.epoch))
            statuses = {status.id: status for status in lookup.settlements}
            for id in sent_ids:
                self._to_post.pop(id, None)
                if not (reservation := ledger.reservations.get(id)) or _may_be_posted(reservation):
                    continue
                if not lookup.history_unread:
                    ledger.reposts.discard(id)
                    if _must_be_cancelled(ledger, reservation, statuses.get(id)):
                        to_cancel.append(id)
        # Send one first. While the executor rejects requests, retrying all would fill its write queue.
        for group in (to_cancel[:1], to_cancel[1:]):
            await asyncio.gather(*(self._cancel_settlement(id, journal) for id in group))

    async def _cancel_settlement(self, id: str, journal: JournalCursor) -> None:
        """The response covers every post of `id`, earlier or later, even from a copy of this store."""
        record = await self._executor.cancel(id, position=journal.position)
        if isinstance(record, Refused | Unknown):
            await self._raise_failure(record, journal)
        await self._check_position(record.position, journal)
        self._to_post.pop(id, None)
        self._commands.ledger.reposts.discard(id)
        await self._commands.run(
            lambda ledger: updates.apply_response(ledger, journal.epoch, [record], record.position)
        )

    async def _check_position(self, position: str, journal: JournalCursor, *, may_lag: bool = False) -> None:
        if updates.is_journal_lost(journal, position, may_lag=may_lag):
            await self._raise_failure(_JOURNAL_LOST, journal)
        self._unreachable_since = None
        self._alerts.clear_alert("executor_unreachable", "executor")

    async def _raise_failure(self, response: Refused | Unknown, journal: JournalCursor) -> NoReturn:
        if isinstance(response, Unknown):
            self._unreachable_since = self._unreachable_since or time.monotonic()
            if time.monotonic() - self._unreachable_since > UNREACHABLE_ALERT_S:
                self._alerts.raise_alert("executor_unreachable", "executor", response.cause)
            raise Unavailable(f"no response from the executor: {response.cause}")
        if response.status == _JOURNAL_LOST.status:
            self._alerts.raise_alert("journal_changed", "executor", _JOURNAL_LOST.error)
            await self._commands.run(partial(outcomes.mark_journal_lost, epoch=journal.epoch))
        else:
            self._alerts.raise_alert("executor_refuses", "executor", f"{response.status}: {response.error}")
        raise Unavailable(f"the executor rejected the request: {response.error}")


def _is_in_current_epoch(ledger: Ledger, id: str) -> bool:
    reservation = ledger.reservations.get(id)
    return reservation is not None and reservation.epoch == ledger.journal.epoch


def _may_be_posted(reservation: Reservation) -> bool:
    """A journal that lacks a released match would run it. A booked fill is in the books either way."""
    return reservation.stage is Stage.FILLED or (_is_open(reservation) and not reservation.restored)


def _must_be_cancelled(ledger: Ledger, reservation: Reservation, status: SettlementStatus | None) -> bool:
    if not _is_open(reservation):
        return status is None or status.state in (State.QUEUED, State.HELD)
    is_idle = status is None or updates.awaits_repost(status)
    return is_idle and not rollbacks.is_held(ledger, reservation)


def _is_open(reservation: Reservation) -> bool:
    return reservation.stage is Stage.RESERVED
