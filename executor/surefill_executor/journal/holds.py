"""Holds the settlements that a rolled-back journal may have lost a cancel of. Nothing here has a deadline.

`Settlement.unconfirmed` is None if the settlement was posted since the journal was last opened, False if it
was not, and True if a rollback has been found or suspected since it was last posted.
"""

from sqlalchemy import Connection, select

from surefill_executor.domain.errors import ConflictError
from surefill_executor.domain.settlement import mark_held_as_stale, mark_rejected
from surefill_executor.domain.states import OPEN, UNSIGNED, Reason, State
from surefill_executor.journal import dependencies, epoch_records, key_histories, matcher_starts, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

MAX_EXPIRED_PER_COMMIT = 2_000

_settlements = tables.settlements.c
_OPEN = is_in_values(_settlements.state, sorted(OPEN))
_SUSPECTED = _settlements.unconfirmed.is_not(None), _settlements.unconfirmed.is_(True), _OPEN


def mark_opened(unit: UnitOfWork) -> None:
    """Mark every key as unread, since the journal may be an old copy until the chain shows otherwise."""
    key_histories.mark_unread(unit)
    for settlement in unit.load_settlements(_OPEN, _settlements.unconfirmed.is_(None)):
        unit.update_settlement(settlement._replace(unconfirmed=False))


def mark_rolled_back(unit: UnitOfWork, cause: str, *, is_proven: bool) -> None:
    """Hold every settlement that has not been posted since `mark_opened`."""
    if not unit.header.rollback_is_proven:
        unit.header = unit.header._replace(rollback_cause=cause, rollback_is_proven=is_proven)
        if is_proven:
            matcher_starts.record_gap(unit)
    for settlement in unit.load_settlements(_OPEN, _settlements.unconfirmed.is_(False)):
        if settlement.state in UNSIGNED:
            unit.record_change(mark_held_as_stale(settlement))
        else:
            unit.update_settlement(settlement._replace(unconfirmed=True))


def confirm_no_data_loss(unit: UnitOfWork, operator: str | None, force: bool) -> None:
    """Release the holds on an operator's confirmation. If the chain later shows a rollback, they return."""
    if unit.header.rollback_is_proven and not force:
        raise ConflictError(
            f"the rollback is proven: {unit.header.rollback_cause}. A held settlement may have been cancelled"
            " since, so post again each one that is still required, or force the release"
        )
    unit.header = unit.header._replace(rollback_cause=None, rollback_is_proven=False)
    epoch_records.close_unowned(unit, include_unread=True)
    suspected = [
        settlement for settlement in unit.load_settlements(*_SUSPECTED) if not settlement.is_recovered
    ]
    with_open_parents = dependencies.find_blocked_seqs(unit, {settlement.seq for settlement in suspected})
    for settlement in suspected:
        settlement = settlement._replace(unconfirmed=False)
        if settlement.reason is Reason.STALE_STORE:
            state = State.HELD if settlement.seq in with_open_parents else State.QUEUED
            unit.record_change(settlement._replace(state=state, reason=None, detail=None), operator=operator)
        else:
            unit.update_settlement(settlement)


def is_update_due(connection: Connection, chain_time: int) -> bool:
    """Return whether `update_holds` would change anything."""
    first = select(_settlements.seq).where(*_SUSPECTED).limit(1)
    expired = first.where(_settlements.state == State.HELD, _settlements.expiry < chain_time)
    return connection.scalar(first) is None or connection.scalar(expired) is not None


def update_holds(unit: UnitOfWork, chain_time: int) -> None:
    """Reject held settlements that have expired, and clear the rollback once it affects no settlement."""
    if unit.header.history_unread:
        return
    if not unit.load_settlements(*_SUSPECTED, limit=1):
        unit.header = unit.header._replace(rollback_cause=None, rollback_is_proven=False)
    expired = _settlements.state == State.HELD, _settlements.expiry < chain_time
    for settlement in unit.load_settlements(*_SUSPECTED, *expired, limit=MAX_EXPIRED_PER_COMMIT):
        unit.record_change(mark_rejected(settlement, Reason.DEADLINE, "it expired while it was held"))
