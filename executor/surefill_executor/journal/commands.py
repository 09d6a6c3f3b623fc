"""Commands from callers and operators. None of them makes a signed settlement terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from surefill_executor.domain.errors import ConflictError, HistoryUnreadError, UnknownIdError
from surefill_executor.domain.ids import DERIVED_PREFIX
from surefill_executor.domain.settlement import Settlement, mark_rejected, mark_withdrawn
from surefill_executor.domain.states import OPEN, SIGNED, UNSIGNED, Reason, State
from surefill_executor.journal import recovery, rows, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

_settlements = tables.settlements.c


class Withdrawal(NamedTuple):
    """The last of an instance's waiting callers has timed out or disconnected."""

    reason: Reason
    deadline: float
    """The latest deadline of those callers."""


def withdraw_settlements(unit: UnitOfWork, withdrawals: Mapping[int, Withdrawal], instance: str) -> None:
    """Reject each unsigned settlement, unless another request has extended or removed its deadline.

    While history is unread it may have settled, so it stays open. A caller that receives `timeout` keeps its
    pair, so that settlement may be signed later. One whose caller disconnected is withdrawn at signing time.
    """
    for seq, settlement in unit.load_by_seqs(withdrawals).items():
        reason, deadline = withdrawals[seq]
        is_disconnected = reason is Reason.CALLER_GONE
        awaited_elsewhere = is_disconnected and settlement.caller not in (None, instance)
        if settlement.state not in UNSIGNED or not settlement.sign_by or awaited_elsewhere:
            continue
        # A caller with no id treats a disconnect as a failure, whatever deadline an earlier request set.
        if settlement.sign_by > deadline and not (is_disconnected and settlement.caller):
            continue
        if unit.header.history_unread:
            unit.update_settlement(
                settlement._replace(sign_by=unit.now if is_disconnected else None, caller=None)
            )
        else:
            unit.record_change(mark_withdrawn(settlement, reason))


def mark_delivered(unit: UnitOfWork, seqs: Sequence[int]) -> None:
    """Record that the successes `seqs` were delivered to a waiting caller."""
    for seq in seqs:
        unit.cache.evict_settlement(seq)  # A reorg may have opened it again.
    unit.connection.execute(
        tables.settlements.update().where(is_in_values(_settlements.seq, seqs)).values(awaited=None)
    )


def acknowledge_success(unit: UnitOfWork, id: str, operator: str | None) -> None:
    """Record that the success `id` has been booked. With `operator`, an event records who did and when."""
    if (settlement := _require_settlement(unit, id)).state is not State.SUCCESS:
        raise ConflictError(f"the settlement is {settlement.state}, not a success")
    if settlement.awaited and operator:
        unit.record_change(settlement._replace(awaited=None), "acknowledged", operator=operator)
    else:
        unit.update_settlement(settlement._replace(awaited=None))


def cancel_settlement(unit: UnitOfWork, id: str, operator: str | None) -> None:
    """Cancel the settlement `id`. For an unknown id, store a tombstone that rejects a late request."""
    settlement = recovery.find_settlement(unit, id)
    if unit.header.history_unread and (not settlement or settlement.state in UNSIGNED):
        raise HistoryUnreadError
    if not settlement:
        if id.startswith(DERIVED_PREFIX):
            raise UnknownIdError
        placeholder = Settlement(seq=unit.allocate_seq(), id=id, created_at=unit.now, state=State.QUEUED)
        tombstone = mark_rejected(
            placeholder, Reason.TOMBSTONE, "the id was cancelled before its request arrived"
        )
        unit.record_change(tombstone, operator=operator)
    elif settlement.state in UNSIGNED:
        unit.record_change(
            mark_rejected(settlement, Reason.CANCELLED, "cancelled while unsigned"), operator=operator
        )
    elif settlement.state in SIGNED and not settlement.cancel:
        unit.record_change(
            settlement._replace(cancel=Reason.CANCELLED), "cancel_requested", operator=operator
        )
        _cancel_transaction(unit, settlement, Reason.CANCELLED)


def release_settlement(unit: UnitOfWork, id: str, operator: str, reference: str) -> None:
    """Accept an operator's release.

    It takes effect when the chain proves the drop; a receipt overrides it.
    """
    if (settlement := _require_settlement(unit, id)).state not in OPEN:
        raise ConflictError(f"the settlement has already ended as {settlement.state}")
    if settlement.is_recovered:
        raise ConflictError("the settlement was found on chain; post its request again to get its outcome")
    if unit.header.history_unread and settlement.state in UNSIGNED:
        raise HistoryUnreadError
    marked = settlement._replace(cancel=Reason.OPERATOR)
    marked = unit.record_change(marked, "release_accepted", operator=operator, reference=reference)
    if settlement.state in UNSIGNED:
        unit.record_change(mark_rejected(marked, Reason.OPERATOR, "released by an operator while unsigned"))
    elif settlement.cancel is not Reason.OPERATOR:
        _cancel_transaction(unit, settlement, Reason.OPERATOR)


def set_paused_by(unit: UnitOfWork, operator: str | None) -> None:
    unit.header = unit.header._replace(paused_by=operator)


def _require_settlement(unit: UnitOfWork, id: str) -> Settlement:
    if settlement := recovery.find_settlement(unit, id):
        return settlement
    raise HistoryUnreadError() if unit.header.history_unread else UnknownIdError()


def _cancel_transaction(unit: UnitOfWork, settlement: Settlement, reason: Reason) -> None:
    [transaction] = rows.read_transactions(
        unit.connection, tables.transactions.c.id == settlement.transaction_id
    )
    released_at = unit.now if reason is Reason.OPERATOR else transaction.released_at
    unit.update_transaction(transaction, cancel=transaction.cancel or reason, released_at=released_at)
