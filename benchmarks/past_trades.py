"""Writes a matcher's past trades straight into its store, since settling that many would take too long."""

import time
from functools import partial

import uvloop
from sqlalchemy import Connection

from benchmarks.matcher_setup import MID_PRICE, SYMBOL, TICK
from surefill.devnet import Devnet
from surefill_infra.db import Database
from surefill_infra.evm.values import ONE
from surefill_matcher.store import SCHEMA, tables

SPAN_S = 23 * 3600


def add_trades(count: int, net: Devnet, url: str) -> None:
    """Insert `count` trades between the first two traders, spread evenly over `SPAN_S`."""
    now, owners = time.time(), [trader.address for trader in net.traders[:2]]

    def insert_rows(first: int, connection: Connection) -> None:
        rows = [
            {
                "trade_id": id,
                "symbol": SYMBOL,
                "aggressor_side": "buy",
                "taker_order_id": f"0x{2 * id:064x}",
                "maker_order_id": f"0x{2 * id + 1:064x}",
                "taker_owner": owners[id % 2],
                "maker_owner": owners[1 - id % 2],
                "settlement_id": f"past-{id}",
                "tx_hash": f"0x{id:064x}",
                "price": MID_PRICE + id % 97 * TICK,
                "size": ONE,
                "taker_fee": TICK,
                "maker_fee": TICK,
                "block_number": 1,
                "final": True,
                "matched_at": now - SPAN_S * (1 - id / count),
            }
            for id in range(first, min(first + 5000, count + 1))
        ]
        connection.execute(tables.trades.insert(), rows)

    async def write_trades() -> None:
        database = await Database.open(url, SCHEMA)
        try:
            for first in range(1, count + 1, 5000):
                await database.write(partial(insert_rows, first))
        finally:
            await database.close()

    uvloop.run(write_trades())
