"""Trader history. Each function is a unit of work for `Database.read`; pages are newest first."""

from functools import reduce
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Row, select

from surefill_matcher.domain.candles import (
    DAY_S,
    HOUR_S,
    INTERVALS_S,
    MINUTE_S,
    Candle,
    floor_to_interval,
    merge_candles,
)
from surefill_matcher.domain.orders import Order
from surefill_matcher.interface import wire
from surefill_matcher.store import candles as stored_candles
from surefill_matcher.store import loading
from surefill_matcher.store import tables as t

MAX_SCANNED_ROWS = 5000
"""The most rows of an owner that one page scans, however few of them pass its filter."""

_MAX_KEY = 2**62
_TRADE_COLUMNS = t.trades.c.keys()
_FILL_FIELDS = tuple(wire.Fill.model_fields)
_OTHER_SIDE = {"buy": "sell", "sell": "buy"}


def read_orders(
    connection: Connection, owner: str, symbol: str | None, query: wire.OrdersQuery
) -> tuple[list[Order], int | None]:
    c = t.orders.c
    scope: list[Any] = [c.owner == owner, *([t.IS_LIVE] if query.status else [])]
    filters = [
        *([c.symbol == symbol] if symbol else []),
        *([c.cancel_reason.is_(None)] if query.status else []),
    ]
    rows, cursor = _scan_page(connection, c.seq, scope, filters, query.cursor, query.limit)
    orders = map(loading.parse_order_row, rows)
    return [order for order in orders if query.status in (None, order.status)], cursor


def read_fills(connection: Connection, owner: str, symbol: str | None, query: wire.FillsQuery) -> wire.Fills:
    c, rows_by_id, cursor = t.trades.c, dict[int, tuple[str, Row[Any]]](), 0
    filters = [c.symbol == symbol] if symbol else []
    for role in ("taker", "maker"):
        scope = [c[f"{role}_owner"] == owner]
        rows, role_cursor = _scan_page(connection, c.trade_id, scope, filters, query.cursor, query.limit)
        rows_by_id |= {row.trade_id: (role, row) for row in rows}
        cursor = max(cursor, role_cursor or 0)
    # Below the point where either scan stopped, the other's rows would leave a gap.
    ids = sorted((trade_id for trade_id in rows_by_id if trade_id >= cursor), reverse=True)
    if len(ids) > query.limit:
        cursor = ids[query.limit - 1]
    return wire.Fills(
        fills=[_build_fill(*rows_by_id[id]) for id in ids[: query.limit]], next_cursor=cursor or None
    )


def read_candles(connection: Connection, symbol: str, query: wire.CandlesQuery) -> wire.Candles:
    c, limit, names = t.candles.c, query.limit, tuple(wire.Candle.model_fields)
    rows = connection.execute(
        select(*c[names])
        .where(c.symbol == symbol, c.interval_s == INTERVALS_S[query.interval])
        .where(c.start < (_MAX_KEY if query.before is None else query.before))
        .order_by(c.start.desc())
        .limit(limit + 1)
    ).all()
    return wire.Candles(
        symbol=symbol,
        interval=query.interval,
        candles=[
            wire.construct_trusted(wire.Candle, **dict(zip(names, row, strict=True))) for row in rows[:limit]
        ],
        next_before=rows[limit - 1].start if len(rows) > limit else None,
    )


def read_last_day(connection: Connection, symbol: str, now: float) -> tuple[Candle | None, int | None]:
    """Return the last 24 hours as one minute-aligned candle, and the last price, however old."""
    start = floor_to_interval(now - DAY_S, MINUTE_S)
    hour = floor_to_interval(start, HOUR_S) + HOUR_S
    parts = stored_candles.read_range(connection, symbol, MINUTE_S, start, hour)
    parts += stored_candles.read_range(connection, symbol, HOUR_S, hour, _MAX_KEY)
    if parts:
        return (day := reduce(merge_candles, parts)), day.close
    newest = read_candles(connection, symbol, wire.CandlesQuery(limit=1)).candles
    return None, newest[0].close if newest else None


def _scan_page(
    connection: Connection,
    key: Column[int],
    scope: list[Any],
    filters: list[ColumnElement[bool]],
    cursor: int | None,
    limit: int,
) -> tuple[list[Row[Any]], int | None]:
    """Return a page of rows and the next cursor. An index must cover `scope` and `key`."""
    scope, min_key = [*scope, key < (_MAX_KEY if cursor is None else cursor)], None
    if filters:
        min_key = connection.scalar(
            select(key).where(*scope).order_by(key.desc()).offset(MAX_SCANNED_ROWS).limit(1)
        )
    query = select(key.table).where(*scope, *filters, key >= (min_key or 0))
    rows = list(connection.execute(query.order_by(key.desc()).limit(limit + 1)))
    return rows[:limit], getattr(rows[limit - 1], key.name) if len(rows) > limit else min_key


def _build_fill(role: str, row: Row[Any]) -> wire.Fill:
    trade = dict(zip(_TRADE_COLUMNS, row, strict=True))
    side = trade["aggressor_side"] if role == "taker" else _OTHER_SIDE[trade["aggressor_side"]]
    trade |= {"role": role, "side": side, "order_id": trade[f"{role}_order_id"], "fee": trade[f"{role}_fee"]}
    return wire.construct_trusted(wire.Fill, **{name: trade[name] for name in _FILL_FIELDS})
