"""Journal queries that return wire models. They also work on a read-only store."""

import itertools

from sqlalchemy import Connection

from surefill_executor.domain.settlement import Settlement
from surefill_executor.interface import wire
from surefill_executor.journal import event_log, queries, rows
from surefill_executor.read_model import views

MAX_SHARES_PER_PAGE = 2_000
"""A page of transactions ends at this many settlements, since building it blocks the event loop."""


def read_record(connection: Connection, id: str) -> wire.SettlementRecord | None:
    if (settlement := queries.find_by_id(connection, id)) is None:
        return None
    position = rows.read_header(connection).position
    history = event_log.read_history(connection, settlement.seq)
    transactions = queries.read_settlement_transactions(connection, settlement.seq)
    return wire.SettlementRecord.model_validate(
        views.build_settlement(settlement)
        | {
            "attempts": views.build_attempts(transactions),
            "history": [views.build_event(change, position.journal) for change in history],
            "position": str(position),
        }
    )


def look_up_settlements(connection: Connection, request: wire.LookupRequest) -> wire.Lookup:
    ids = list(dict.fromkeys(request.ids))
    settlements, header = queries.find_by_ids(connection, ids), rows.read_header(connection)
    return wire.Lookup(
        settlements=[_build_model(settlements[id]) for id in ids if id in settlements],
        unknown_ids=[id for id in ids if id not in settlements],
        history_unread=header.history_unread,
        position=str(header.position),
    )


def read_settlement_page(connection: Connection, query: wire.ListQuery) -> wire.Page:
    settlements = queries.search_settlements(
        connection,
        limit=query.limit + 1,
        state=query.state,
        reference=query.order_id,
        tx_hash=query.tx_hash,
        cursor=query.cursor,
        newest_first=query.order == "newest",
    )
    return wire.Page(
        settlements=list(map(_build_model, settlements[: query.limit])),
        next_cursor=settlements[query.limit - 1].seq if len(settlements) > query.limit else None,
    )


def read_transaction_page(connection: Connection, query: wire.TransactionsQuery) -> wire.TransactionPage:
    until = 2**53 if query.until is None else query.until
    item_counts = queries.read_mined_item_counts(
        connection, query.since or 0, until, query.cursor or 0, query.limit + 1
    )
    shares_before = itertools.accumulate(item_counts.values(), initial=0)
    ids = [id for id, shares in zip(item_counts, shares_before, strict=False) if shares < MAX_SHARES_PER_PAGE]
    ids = ids[: query.limit]
    return wire.TransactionPage(
        transactions=[
            views.build_mined_transaction(*row)
            for row in queries.read_transactions_with_gas_limits(connection, ids)
        ],
        next_cursor=ids[-1] if len(ids) < len(item_counts) else None,
    )


def read_stored_status(connection: Connection, now: float) -> wire.Status:
    """Return the status fields that the store holds. Those of a running instance are empty."""
    header, rollback = rows.read_header(connection), None
    if header.rollback_cause:
        rollback = wire.RollbackStatus(
            cause=header.rollback_cause,
            is_proven=header.rollback_is_proven,
            held_count=queries.count_held_as_stale(connection),
        )
    return wire.Status(
        position=str(header.position),
        chain_id=header.chain_id,
        finalized=header.finalized_number,
        paused_by=header.paused_by,
        open=queries.count_open_by_state(connection),
        unclaimed=queries.count_unclaimed(connection, now),
        oldest_open_s=max(0, now - (queries.find_oldest_open_time(connection) or now)),
        history_unread=header.history_unread,
        rollback=rollback,
        head=None,
        confirmations="",
        batcher=None,
        dry_run=False,
        receipt_timeout_ms=0,
        keys=[],
        nodes=[],
        alerts=[],
    )


def _build_model(settlement: Settlement) -> wire.Settlement:
    return wire.Settlement.model_validate(views.build_settlement(settlement))
