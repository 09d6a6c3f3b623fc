"""Candles and an owner's pages, read from a real store and compared with the trades."""

import itertools
from functools import partial
from random import Random

import pytest

from surefill_infra.db import Database
from surefill_infra.evm.values import ONE
from surefill_matcher.domain.candles import DAY_S, INTERVALS_S
from surefill_matcher.interface import wire
from surefill_matcher.read_model import history, reports
from surefill_matcher.store import SCHEMA, candles, saving
from surefill_matcher.store.tables import leases
from tests.matcher.offline import SYMBOL, OfflineMatcher


async def generate_trades(database, random):
    """Book random fills out of order, and reverse some before or after they reach the candles."""
    engine, unbooked, booked = OfflineMatcher(), [], []
    fence = (await database.write(lambda c: leases.acquire_leases(c, ["active"], "test", 0)))["active"]
    for step in range(120):
        engine.advance_clock(random.choice((0, 1, 20, 70, 400, 9000)))
        maker, taker = random.sample((1, 2), 2)
        price, size, is_bid = random.randint(90, 110) * ONE, random.randint(1, 9) * ONE, random.random() < 0.5
        engine.place_order(maker, is_bid, price, size)
        engine.place_order(taker, not is_bid, price, size)
        unbooked.append(engine.newest.id)
        if random.random() < 0.15 and booked:
            engine.apply_status(booked.pop(random.randrange(len(booked))), "reverted")
        if random.random() < 0.4 or step == 119:
            for id in random.sample(unbooked, len(unbooked)):
                engine.apply_status(id, "success")
            booked, unbooked = booked + unbooked, []
        await database.write(saving.prepare_commit(engine.ledger, fence))
        engine.ledger.mark_committed()
        if random.random() < 0.3:
            await database.write(candles.update_candles)
    while await database.write(candles.update_candles):
        pass
    return engine


def aggregate_trades(trades):
    prices = [trade.price for trade in trades]
    volumes = sum(t.size for t in trades), sum(t.size * t.price // ONE for t in trades)
    return prices[0], max(prices), min(prices), prices[-1], *volumes, len(trades)


@pytest.mark.stores
@pytest.mark.slow
async def test_candles_and_pages_agree_with_the_trades(store_url, monkeypatch):
    monkeypatch.setattr(candles, "PAGE_ROWS", 7)
    monkeypatch.setattr(history, "MAX_SCANNED_ROWS", 4)
    database = await Database.open(store_url, SCHEMA)
    try:
        engine = await generate_trades(database, Random(1))
        await database.read(partial(check_candles, now=engine.ledger.clock.wall))
        await database.read(partial(check_pages, engine))
    finally:
        await database.close()


def check_candles(connection, now):
    trades = sorted(
        reports.read_trades(connection, SYMBOL, 1000).trades, key=lambda t: (t.matched_at, t.trade_id)
    )
    assert 90 < len(trades) < 120 and now > 1.5 * DAY_S
    for interval, seconds in INTERVALS_S.items():
        found, before = [], None
        while not found or before is not None:
            page = history.read_candles(
                connection, SYMBOL, wire.CandlesQuery(interval=interval, limit=9, before=before)
            )
            found, before = found + page.candles, page.next_before
        groups = itertools.groupby(trades, lambda trade, s=seconds: trade.matched_at // s * s)
        assert [tuple(vars(c).values()) for c in found[::-1]] == [
            (started_at, *aggregate_trades([*g])) for started_at, g in groups
        ]
    for end in (now, now + 5000, now + 40_000):
        day, last_price = history.read_last_day(connection, SYMBOL, end)
        assert day[:7] == aggregate_trades([t for t in trades if t.matched_at >= (end - DAY_S) // 60 * 60])
    assert (
        history.read_last_day(connection, SYMBOL, now + 2 * DAY_S)
        == (None, last_price)
        == (None, trades[-1].price)
    )


def check_pages(engine, connection):
    owner, trades = f"0x{1:040x}", reports.read_trades(connection, SYMBOL, 1000).trades
    own_order_ids = [order.id for order in reversed(engine.ledger.orders.values()) if order.owner == owner]
    for symbol, limit in itertools.product((None, SYMBOL, "OTHER"), (3, 50)):
        fills, orders = [], []
        for cursor in (cursors := [None]):
            page = history.read_fills(connection, owner, symbol, wire.FillsQuery(limit=limit, cursor=cursor))
            assert len(page.fills) <= limit
            fills += [fill.trade_id for fill in page.fills]
            cursors += [page.next_cursor] if page.next_cursor else []
        for cursor in (cursors := [None]):
            page, next_cursor = history.read_orders(
                connection, owner, symbol, wire.OrdersQuery(limit=limit, cursor=cursor)
            )
            orders += [order.id for order in page]
            cursors += [next_cursor] if next_cursor else []
        assert (fills, orders) == (
            ([], []) if symbol == "OTHER" else ([t.trade_id for t in trades], own_order_ids)
        )
