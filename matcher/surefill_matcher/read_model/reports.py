"""Operator reports. Each is a unit of work for `Database.read`, and needs no running matcher."""

from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Row, select

from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.reservations import RESERVING, Reservation, Stage
from surefill_matcher.interface import wire
from surefill_matcher.store import loading
from surefill_matcher.store import tables as t


def read_reservations(connection: Connection, query: wire.PageQuery, now: float) -> wire.Reservations:
    """Return a page of pending reservations, oldest first."""
    epoch = connection.scalar(select(t.state.c.epoch))
    is_reserving = t.reservations.c.stage.in_(sorted(stage.value for stage in RESERVING))
    rows, cursor = _read_page(connection, t.reservations.c.number, query, t.IS_LIVE, is_reserving)
    reservations = [
        _build_reserved(loading.parse_reservation_row(row), row.epoch != epoch, now) for row in rows
    ]
    return wire.Reservations(reservations=reservations, next_cursor=cursor)


def read_booked_fills(connection: Connection, query: wire.PageQuery) -> wire.BookedFills:
    """Return a page of booked fills, oldest first, with both orders of each."""
    rows, cursor = _read_page(connection, t.trades.c.trade_id, query)
    ids = {order_id for row in rows for order_id in (row.taker_order_id, row.maker_order_id)}
    parties = {order.id: _build_party(order) for order in loading.read_orders(connection, ids=ids)}
    fills = [
        wire.BookedFill.model_construct(
            **row._mapping, taker=parties[row.taker_order_id], maker=parties[row.maker_order_id]
        )
        for row in rows
    ]
    return wire.BookedFills(fills=fills, next_cursor=cursor)


def read_order_totals(connection: Connection, query: wire.PageQuery) -> wire.Parties:
    """Return a page of orders, oldest first, with the amounts to compare with the chain's `filled`."""
    rows, cursor = _read_page(connection, t.orders.c.seq, query)
    return wire.Parties(
        orders=[_build_party(loading.parse_order_row(row)) for row in rows], next_cursor=cursor
    )


def read_audit_log(connection: Connection, query: wire.PageQuery) -> wire.AuditRows:
    """Return a page of corrections, forced releases and orphans, oldest first."""
    rows, cursor = _read_page(connection, t.audit.c.number, query)
    return wire.AuditRows(rows=[wire.AuditRow(**row._mapping) for row in rows], next_cursor=cursor)


def read_trades(
    connection: Connection, symbol: str | None, limit: int, before: int | None = None
) -> wire.Trades:
    names = tuple(wire.Trade.model_fields)
    query = select(*t.trades.c[names]).order_by(t.trades.c.trade_id.desc()).limit(limit + 1)
    if symbol is not None:
        query = query.where(t.trades.c.symbol == symbol)
    if before is not None:
        query = query.where(t.trades.c.trade_id < before)
    rows = connection.execute(query).all()
    return wire.Trades(
        trades=[
            wire.construct_trusted(wire.Trade, **dict(zip(names, row, strict=True))) for row in rows[:limit]
        ],
        next_before_trade_id=rows[limit - 1].trade_id if len(rows) > limit else None,
    )


def _read_page(
    connection: Connection, key: Column[int], query: wire.PageQuery, *conditions: Any | ColumnElement[bool]
) -> tuple[list[Row[Any]], int | None]:
    statement = select(key.table).where(key > query.cursor, *conditions).order_by(key).limit(query.limit + 1)
    rows = list(connection.execute(statement))
    return rows[: query.limit], getattr(rows[-2], key.name) if len(rows) > query.limit else None


def _build_party(order: Order) -> wire.Party:
    return wire.Party.model_construct(
        order_id=order.id,
        module=order.signed.action.module,
        owner_address=order.owner,
        subaccount_id=order.signed.action.subaccount_id,
        nonce=order.signed.action.nonce,
        filled_before=order.filled_before,
        filled_amount=order.filled,
        reserved_amount=order.reserved,
    )


def _build_reserved(reservation: Reservation, is_orphaned: bool, now: float) -> wire.Reserved:
    if reservation.stage is Stage.FAILED:
        reason = f"its settlement is {reservation.state}; looking for the order at fault"
    elif is_orphaned:
        reason = "the journal that it went to is lost, and the new one lacks a key that may have signed it"
    elif reservation.restored and reservation.state in (None, "queued", "held"):
        reason = "the matcher's store may be rolled back, so it is not posted"
    elif reservation.state:
        reason = f"its settlement is {reservation.state}"
    else:
        reason = "the executor has not acknowledged it"
    return wire.Reserved.model_construct(
        settlement_id=reservation.id,
        symbol=reservation.symbol,
        taker_order_id=reservation.taker_id,
        maker_order_ids=[fill.maker_id for fill in reservation.fills],
        size=sum(fill.amount for fill in reservation.fills),
        state=reservation.state,
        tx_hash=reservation.tx_hash,
        orphaned=is_orphaned,
        reason=reason,
        created_at=reservation.created_at,
        age_s=max(0.0, now - reservation.created_at),
    )
