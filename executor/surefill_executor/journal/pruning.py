"""Deletes the bulk data of final settlements. Ids, outcomes, hashes and operator actions are permanent."""

import itertools

from sqlalchemy import exists, func, select

from surefill_executor.domain.transaction import Phase
from surefill_executor.journal import event_log, signed_bytes, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

EVENT_BATCH_SIZE = 2_000

_events, _items, _transactions = tables.events.c, tables.transaction_items.c, tables.transactions.c
_HAS_A_CALL = exists().where(
    tables.calls.c.seq >= _events.settlement_seq, tables.calls.c.seq < _events.settlement_seq + _events.length
)


def prune_settlements(unit: UnitOfWork, before: float) -> int | None:
    """Prune one batch of events older than `before`. Return the settlement count, or None if none remains."""
    connection, header = unit.connection, unit.header
    delivered = connection.scalar(select(func.min(tables.deliveries.c.event_seq)))
    last = header.event_seq if delivered is None else delivered
    query = select(*_events["seq", "length", "at", "settlement_seq", "final"]).where(
        _events.seq.between(header.pruned_seq + 1, header.pruned_seq + EVENT_BATCH_SIZE),
        _events.seq + _events.length - 1 <= last,
    )
    found = connection.execute(query.order_by(_events.seq)).all()
    if not (expired_runs := list(itertools.takewhile(lambda run: run.at < before, found))):
        return None
    unit.header = header._replace(pruned_seq=expired_runs[-1].seq + expired_runs[-1].length - 1)

    finished = {
        run.settlement_seq + offset for run in expired_runs if run.final for offset in range(run.length)
    }
    transactions = connection.execute(
        select(_items.seq, _transactions.id, _transactions.phase)
        .join_from(tables.transaction_items, tables.transactions, _transactions.id == _items.transaction_id)
        .where(is_in_values(_items.seq, finished))
    ).all()
    finished -= {transaction.seq for transaction in transactions if transaction.phase is not Phase.FINAL}
    signed_bytes.delete_signed_bytes(
        connection, {transaction.id for transaction in transactions if transaction.phase is Phase.FINAL}
    )
    connection.execute(tables.calls.delete().where(is_in_values(tables.calls.c.seq, finished)))
    # A run is deleted with the last of its settlements.
    history = (
        event_log.build_settlement_filter(finished),
        _events.seq <= expired_runs[-1].seq,
        _events.operator.is_(None),
    )
    connection.execute(tables.events.delete().where(*history, ~_HAS_A_CALL))
    return len(finished)
