"""Applies settlement updates to the ledger, idempotently. No I/O."""

from dataclasses import replace

from surefill_matcher.domain.errors import ConflictError, NotFoundError
from surefill_matcher.domain.ledger import AuditEntry, AuditKind, JournalCursor, Ledger
from surefill_matcher.domain.reservations import (
    RESERVING,
    Outcome,
    Reservation,
    SettlementUpdate,
    Stage,
    compute_next_stage,
)


def apply_update(ledger: Ledger, update: SettlementUpdate) -> None:
    if (before := ledger.reservations.get(update.id)) is None or before.final:
        return
    ledger.unsent.discard(before.id)
    # A journal that has not adopted an orphan could reject a match that has already settled.
    if before.epoch != ledger.journal.epoch:
        return
    if update.awaits_repost and before.stage is Stage.RESERVED and not before.restored:
        ledger.reposts.add(before.id)
    if update.seq <= before.seq:
        return
    if update.outcome is None and before.stage is not Stage.RESERVED:
        return
    after = before._replace(
        stage=compute_next_stage(before, update.outcome),
        forced=before.forced or update.outcome is Outcome.RELEASED_BY_OPERATOR,
        state=update.state,
        reason=update.reason,
        revert=update.revert,
        tx_hash=update.tx_hash,
        block_number=update.block_number,
        gas_used=update.gas_used,
        final=update.final and update.outcome is not None,
    )
    if after == before:
        return
    if after.forced and not before.forced:
        add_audit_entry(
            ledger, "forced_release", after, "released by an operator, with no proof from the chain"
        )
    transition_reservation(ledger, after._replace(seq=update.seq))


def mark_journal_lost(ledger: Ledger, epoch: int) -> None:
    """Start a new epoch after the journal was replaced or restored.

    Reservations that may have been posted to the lost journal become orphans.
    """
    if is_current_epoch := epoch == ledger.journal.epoch:
        ledger.set_journal(JournalCursor(epoch=epoch + 1, senders=ledger.journal.senders))
        ledger.reposts.clear()
    for reservation in list(ledger.reservations.values()):
        if reservation.id in ledger.unsent:
            ledger.put_reservation(reservation._replace(epoch=ledger.journal.epoch))
        elif is_current_epoch and reservation.epoch == epoch:
            add_audit_entry(
                ledger, "orphaned", reservation, "the executor's journal was replaced or restored"
            )


def transition_reservation(ledger: Ledger, after: Reservation) -> None:
    """The only function that changes a reservation's stage. Reversing an outcome is a correction."""
    before = ledger.reservations[after.id]
    if after.stage is not before.stage:
        for order_id, amount in after.amounts.items():
            ledger.move_amount(order_id, amount, before.stage, after.stage)
        if before.stage is Stage.FILLED:
            add_audit_entry(ledger, "taken_back", before, f"the settlement is now {after.state}")
            after = after._replace(first_trade_id=None)
            if before.block_number == ledger.last_fill_block:
                # The head may stay lower, and fault attribution waits for a node that has the last fill.
                others = (r for r in ledger.reservations.values() if r is not before)
                blocks = (r.block_number or 0 for r in others if r.stage is Stage.FILLED)
                ledger.last_fill_block = max(blocks, default=0)
        elif after.stage is Stage.FILLED:
            if before.stage not in RESERVING:
                add_audit_entry(ledger, "booked_late", after, f"the settlement had been {before.state}")
            after = after._replace(first_trade_id=ledger.last_trade_id + 1)
            ledger.last_trade_id += len(after.fills)
    if after.stage is Stage.FILLED and after.block_number != before.block_number:
        ledger.last_fill_block = after.block_number or 0
    ledger.put_reservation(after)
    if after.stage is Stage.FILLED and before.stage is not Stage.FILLED:
        _record_success(ledger, after)


def add_audit_entry(ledger: Ledger, kind: AuditKind, reservation: Reservation, detail: str) -> None:
    ledger.changes.audit.append(AuditEntry(kind=kind, reservation=reservation, detail=detail))


def _record_success(ledger: Ledger, filled: Reservation) -> None:
    """A fill resets its pairs' retry delays, and raises its wallets' in-flight limits."""
    wallets = ledger.wallets.filter_wallets(ledger.orders[id].signed.action.signer for id in filled.amounts)
    for wallet in wallets:
        ledger.wallets.settled[wallet] += 1
    if filled.gas_used and not wallets:
        ledger.gas_caps.record_fill(filled.symbol, len(filled.fills), filled.gas_used)
    for fill in filled.fills:
        ledger.retry_causes.get(filled.taker_id, {}).pop(fill.maker_id, None)


def list_orphans(ledger: Ledger) -> list[Reservation]:
    return [r for r in ledger.reservations.values() if r.epoch != ledger.journal.epoch]


def adopt_orphans(ledger: Ledger, senders: frozenset[str]) -> None:
    """Pass the orphans to the current journal, if `senders` has every key that may have signed them.

    The executor reads and fences its keys before it signs or rejects, so it cannot settle an id twice.
    """
    journal = ledger.journal
    if (orphans := list_orphans(ledger)) and not journal.senders <= senders:
        senders |= journal.senders
    else:
        for orphan in orphans:
            # A terminal state stands until the settlement reaches one in this journal.
            state = None if orphan.stage is Stage.RESERVED else orphan.state
            ledger.put_reservation(orphan._replace(epoch=journal.epoch, seq=0, state=state))
            ledger.reposts.add(orphan.id)
    ledger.set_journal(replace(journal, senders=senders))


def write_off_orphan(ledger: Ledger, id: str, operator: str, reference: str) -> None:
    """Release an orphan whose keys no executor has, for `operator`. A later fill is still booked."""
    if (orphan := ledger.reservations.get(id)) is None or orphan.stage is not Stage.RESERVED:
        raise NotFoundError("is not reserved", field="id")
    if orphan.epoch == ledger.journal.epoch:
        raise ConflictError("is not an orphan; release its settlement at the executor", field="id")
    add_audit_entry(ledger, "forced_release", orphan, f"{operator}: {reference}")
    transition_reservation(ledger, orphan._replace(stage=Stage.WRITTEN_OFF, forced=True))
