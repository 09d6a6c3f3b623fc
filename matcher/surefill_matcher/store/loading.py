"""Reads stored orders and reservations, and rebuilds a ledger from them."""

from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Column, Connection, Row, func, or_, select

from surefill_contracts.derive.match import Action, TradeData
from surefill_infra.db import Database, Rollback
from surefill_infra.db.sql import is_in_parameter
from surefill_matcher.domain.ledger import Changes, JournalCursor, Ledger
from surefill_matcher.domain.orders import CancelReason, Order, SignedOrder
from surefill_matcher.domain.reservations import Fill, Reservation, Stage
from surefill_matcher.store import risk_records
from surefill_matcher.store import tables as t

PAGE_ROWS = 2000

_ORDERS = select(t.orders).where(
    or_(is_in_parameter(t.orders.c.id, "ids"), is_in_parameter(t.orders.c.key, "keys"))
)
_ORDER_COLUMNS = t.orders.c.keys()
_ACTION_FIELDS = tuple(Action.model_fields)


def read_orders(connection: Connection, *, ids: Iterable[str] = (), keys: Iterable[str] = ()) -> list[Order]:
    rows = connection.execute(_ORDERS, {"ids": list(ids), "keys": list(keys)})
    return [parse_order_row(row) for row in rows]


def read_rollbacks(connection: Connection) -> list[Rollback]:
    """Return the rollbacks that no operator has cleared, oldest first."""
    columns = t.rollbacks.c
    query = select(*columns["cause", "is_proven", "lost_since", "detected_at"]).order_by(columns.number)
    return [
        Rollback(**row._asdict()) for row in connection.execute(query.where(columns.cleared_by.is_(None)))
    ]


async def load_ledger(ledger: Ledger, database: Database) -> None:
    """Load page by page, so that the lease can be renewed. The lease keeps the pages consistent."""
    await database.read(partial(_load_counters, ledger))
    await database.read(partial(risk_records.load_records, ledger))
    async for rows in _read_live_rows(database, t.orders.c.seq):
        for row in rows:
            ledger.load_order(parse_order_row(row))
    async for rows in _read_live_rows(database, t.reservations.c.number):
        page = [parse_reservation_row(row) for row in rows]
        missing_ids = [id for reservation in page for id in reservation.amounts if id not in ledger.orders]
        for order in await database.read(partial(read_orders, ids=missing_ids)):
            ledger.load_order(order)
        for reservation in page:
            ledger.put_reservation(reservation)
    ledger.changes = Changes()


def parse_order_row(row: Row[Any]) -> Order:
    """Parse a full row of `orders`. A dictionary is several times faster to read than row attributes."""
    values = dict(zip(_ORDER_COLUMNS, row, strict=True))
    signed = SignedOrder(
        id=values["id"],
        key=values["key"],
        symbol=values["symbol"],
        action=Action.model_validate({name: values[name] for name in _ACTION_FIELDS}),
        signature=values["signature"],
        terms=TradeData.decode(values["data"]),
        post_only=values["post_only"],
        time_in_force=values["time_in_force"],
    )
    return Order(
        signed=signed,
        seq=values["seq"],
        created_at=values["created_at"],
        filled_before=values["filled_before"],
        filled=values["filled"],
        reserved=values["reserved"],
        written_off=values["written_off"],
        cancel_reason=values["cancel_reason"] and CancelReason(values["cancel_reason"]),
        is_suspended=values["is_suspended"],
    )


def parse_reservation_row(row: Row[Any]) -> Reservation:
    values = {name: getattr(row, name) for name in Reservation._fields}
    fills = tuple(Fill(maker_id, *map(int, numbers)) for maker_id, *numbers in row.fills)
    values.update(fills=fills, stage=Stage(row.stage))
    return Reservation(**values)


def _load_counters(ledger: Ledger, connection: Connection) -> None:
    state = connection.execute(select(t.state)).one()
    ledger.journal = JournalCursor(
        epoch=state.epoch, position=state.position, cursor=state.cursor, senders=frozenset(state.senders)
    )
    ledger.rollbacks = read_rollbacks(connection)
    ledger.last_trade_id = state.last_trade_id
    ledger.last_order_seq = connection.scalar(select(func.max(t.orders.c.seq))) or 0
    newest_fill = select(t.trades.c.block_number).order_by(t.trades.c.trade_id.desc()).limit(1)
    ledger.last_fill_block = connection.scalar(newest_fill) or 0
    ledger.spent_digests = {row.digest: row.expiry for row in connection.execute(select(t.spent_digests))}


async def _read_live_rows(database: Database, key: Column[int]) -> AsyncIterator[Sequence[Row[Any]]]:
    def read_page(last_key: int, connection: Connection) -> Sequence[Row[Any]]:
        query = select(key.table).where(t.IS_LIVE, key > last_key).order_by(key).limit(PAGE_ROWS)
        return connection.execute(query).all()

    last_key = 0
    while rows := await database.read(partial(read_page, last_key)):
        yield rows
        last_key = getattr(rows[-1], key.name)
