"""Maintains the stored candles, which aggregate the stored trades up to a cursor."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from surefill_infra.db import is_in_values
from surefill_matcher.domain.candles import INTERVALS_S, MINUTE_S, Candle, floor_to_interval, merge_candles
from surefill_matcher.store import tables as t

PAGE_ROWS = 1000

Key = tuple[str, int, int]
"""Symbol, interval and start."""

_KEY = ("symbol", "interval_s", "start")
_DELETE = t.candles.delete().where(*(t.candles.c[name] == bindparam(f"old_{name}") for name in _KEY))
_TRADES = select(*t.trades.c["price", "size", "matched_at", "symbol", "trade_id"])


def update_candles(connection: Connection) -> bool:
    """Apply a page of reversed trades and a page of new trades. Return whether more may remain."""
    cursor = connection.execute(select(t.candle_cursor)).first()
    trade_id, audit_number = (cursor.trade_id, cursor.audit_number) if cursor else (0, 0)
    entries = connection.execute(
        select(*t.audit.c["number", "kind"], *t.reservations.c["symbol", "created_at"])
        .join_from(t.audit, t.reservations, t.reservations.c.id == t.audit.c.settlement_id)
        .where(t.audit.c.number > audit_number)
        .order_by(t.audit.c.number)
        .limit(PAGE_ROWS)
    ).all()
    minutes = {
        (e.symbol, floor_to_interval(e.created_at, MINUTE_S)) for e in entries if e.kind == "taken_back"
    }
    for symbol, minute in sorted(minutes):
        _rebuild_candles(connection, symbol, minute, trade_id)
    new_trades_query = (
        _TRADES.where(t.trades.c.trade_id > trade_id).order_by(t.trades.c.trade_id).limit(PAGE_ROWS)
    )
    if trades := connection.execute(new_trades_query).all():
        _add_trades(connection, trades)
    connection.execute(
        t.candle_cursor.update() if cursor else t.candle_cursor.insert(),
        {
            "id": 1,
            "trade_id": trades[-1].trade_id if trades else trade_id,
            "audit_number": entries[-1].number if entries else audit_number,
        },
    )
    return PAGE_ROWS in (len(entries), len(trades))


def read_range(connection: Connection, symbol: str, interval_s: int, start: int, end: int) -> list[Candle]:
    """Return the candles whose start is in [`start`, `end`), oldest first."""
    c = t.candles.c
    query = select(t.candles).where(
        c.symbol == symbol, c.interval_s == interval_s, c.start >= start, c.start < end
    )
    return [_parse_candle_row(row) for row in connection.execute(query.order_by(c.start))]


def _add_trades(connection: Connection, trades: Iterable[Row[Any]]) -> None:
    minutes: dict[Key, Candle] = {}
    for trade in trades:
        key = trade.symbol, MINUTE_S, floor_to_interval(trade.matched_at, MINUTE_S)
        _merge_into(minutes, key, Candle.from_trade(trade.price, trade.size, trade.matched_at))
    added: dict[Key, Candle] = {}
    for (symbol, _, minute), candle in minutes.items():
        for interval_s in INTERVALS_S.values():
            _merge_into(added, (symbol, interval_s, floor_to_interval(minute, interval_s)), candle)
    conditions = (
        is_in_values(t.candles.c[name], {key[index] for key in added}) for index, name in enumerate(_KEY)
    )
    for row in connection.execute(select(t.candles).where(*conditions)):
        if (key := (row.symbol, row.interval_s, row.start)) in added:
            added[key] = merge_candles(_parse_candle_row(row), added[key])
    _save_candles(connection, added)


def _rebuild_candles(connection: Connection, symbol: str, minute: int, last_trade_id: int) -> None:
    """A high or a low cannot be subtracted, so aggregate each candle again from the next shorter ones."""
    c = t.trades.c
    query = _TRADES.where(c.symbol == symbol, c.matched_at >= minute, c.matched_at < minute + MINUTE_S)
    rows = connection.execute(query.order_by(c.matched_at, c.trade_id))
    parts = [Candle.from_trade(*row[:3]) for row in rows if row.trade_id <= last_trade_id]
    shorter_s = None
    for interval_s in INTERVALS_S.values():
        start = floor_to_interval(minute, interval_s)
        if shorter_s:
            parts = read_range(connection, symbol, shorter_s, start, start + interval_s)
        _save_candles(
            connection, {(symbol, interval_s, start): reduce(merge_candles, parts) if parts else None}
        )
        shorter_s = interval_s


def _save_candles(connection: Connection, candles: Mapping[Key, Candle | None]) -> None:
    connection.execute(_DELETE, [{f"old_{n}": v for n, v in zip(_KEY, key, strict=True)} for key in candles])
    if rows := [dict(zip(_KEY, key, strict=True)) | c._asdict() for key, c in candles.items() if c]:
        connection.execute(t.candles.insert(), rows)


def _merge_into(candles: dict[Key, Candle], key: Key, candle: Candle) -> None:
    candles[key] = merge_candles(candles[key], candle) if key in candles else candle


def _parse_candle_row(row: Row[Any]) -> Candle:
    return Candle(*row[len(_KEY) :])
