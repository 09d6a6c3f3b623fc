"""Random orders and cancels under faults, with some underfunded traders. SOAK_ORDERS sets the size."""

import asyncio
import os
from collections import Counter
from random import Random

import pytest

from surefill.devnet.venue import FEE_SUBACCOUNT
from surefill_infra.evm.values import ONE
from surefill_matcher.interface.client import Refused
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml, to_wei
from tests.support.node_proxy import ANY
from tests.support.proxy import HttpFault
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

ORDERS = int(os.environ.get("SOAK_ORDERS", 500))
SEED = int(os.environ.get("SOAK_SEED", 1))
TRADERS, UNDERFUNDED_COUNT = 16, 4


def fail_randomly(random, probability):
    async def rule(message, forward):
        if (roll := random.random()) < probability:
            raise HttpFault(random.choice([None, 502]))
        reply = await forward(message)
        if roll < 2 * probability:
            raise HttpFault(random.choice([None, 200, 500]))
        return reply

    return rule


async def read_audit_rows(exchange, name):
    rows, cursor = [], 0
    while cursor is not None:
        page = await exchange.matcher.get(f"/v1/audit/{name}", cursor=cursor, headers=OPERATOR_HEADERS)
        rows, cursor = rows + page[name], page["next_cursor"]
    return rows


@pytest.mark.slow
@pytest.mark.send_modes("batched")
@pytest.mark.devnet(traders=TRADERS)
@pytest.mark.timeout(240 + ORDERS // 10)
async def test_every_filled_amount_and_every_balance_equals_the_chains(cluster, net, node, tmp_path):
    random = Random(SEED)
    (tmp_path / "fees.toml").write_text(
        format_market_toml(SYMBOL, net.asset, maker_fee_bps="1.5", taker_fee_bps=4)
    )
    for units, trader in enumerate(net.traders[:UNDERFUNDED_COUNT]):
        net.set_balance(trader.subaccount_id, "base", units * ONE)
        net.set_balance(trader.subaccount_id, "quote", 100 * units * ONE)
    accounts = [FEE_SUBACCOUNT, *(trader.subaccount_id for trader in net.traders)]
    holdings = [(account, asset) for account in accounts for asset in ("base", "quote")]
    balances = Counter({holding: net.balance(*holding) for holding in holdings})
    exchange = await RunningMatcher.open(cluster, with_executor=False, MARKETS_FILE=tmp_path / "fees.toml")
    await exchange.executor.start(RPC_URL=node.url)
    for proxy, match_all in ((node, ANY), (exchange.node, ANY), (exchange.executor_proxy, "")):
        proxy.on(match_all, fail_randomly(random, 0.02))
    order_numbers, acknowledged, rejected = iter(range(ORDERS)), [], []

    async def run_trader(trader_index):
        own_orders = []
        async with exchange.create_client(trader_index) as client:
            for number in order_numbers:
                if number % 200 == 199:
                    exchange.executor_proxy.close_streams()
                if own_orders and random.random() < 0.25:
                    await client.cancel(own_orders.pop(random.randrange(len(own_orders))))
                price, size = (
                    f"{random.randint(9950, 10050) / 100:.2f}",
                    f"{random.randint(1, 3000) / 1000:.3f}",
                )
                kind = random.choice([{}, {}, {}, {"post_only": True}, {"time_in_force": "ioc"}])
                side = random.choice(["buy", "sell"])
                try:
                    own_orders.append(await client.place(SYMBOL, side, price=price, size=size, **kind))
                except Refused as error:
                    assert trader_index < UNDERFUNDED_COUNT and "insufficient_funds" in str(error)
                    rejected.append(trader_index)
                else:
                    acknowledged.append(own_orders[-1].order_id)

    async def has_no_reservations():
        return not await exchange.get_reservations()

    await asyncio.gather(*map(run_trader, range(TRADERS)))
    await wait_until(has_no_reservations, timeout_s=120 + ORDERS // 100)
    for trader_index in range(TRADERS):
        async with exchange.create_client(trader_index) as client:
            await client.cancel_all()
    await wait_until(has_no_reservations)
    orders, fills = await read_audit_rows(exchange, "orders"), await read_audit_rows(exchange, "fills")
    assert {order["order_id"] for order in orders} == set(acknowledged)
    traded = Counter()
    for fill in fills:
        taker, maker = (int(fill[role]["subaccount_id"]) for role in ("taker", "maker"))
        buyer, seller = (taker, maker) if fill["aggressor_side"] == "buy" else (maker, taker)
        size, taker_fee, maker_fee = (to_wei(fill[name]) for name in ("size", "taker_fee", "maker_fee"))
        for asset, source, target, amount in (
            ("base", seller, buyer, size),
            ("quote", buyer, seller, to_wei(fill["price"]) * size // ONE),
            ("quote", taker, FEE_SUBACCOUNT, taker_fee),
            ("quote", maker, FEE_SUBACCOUNT, maker_fee),
        ):
            balances.update({(source, asset): -amount, (target, asset): amount})
        traded.update({fill["taker_order_id"]: size, fill["maker_order_id"]: size})
    assert dict(balances) == {holding: net.balance(*holding) for holding in holdings}
    for order in orders:
        assert (
            to_wei(order["filled_amount"]) == traded[order["order_id"]] == exchange.fetch_filled_amount(order)
        )

    funded = {trader.address for trader in net.traders[UNDERFUNDED_COUNT:]}
    final_orders = [await exchange.get_order(order) for order in orders]
    blamed = [order for order in final_orders if order["cancel_reason"] == "insufficient_funds"]
    print(
        f"{len(orders)} orders, {len(fills)} fills:",
        Counter(order["cancel_reason"] for order in final_orders),
    )
    assert len(fills) > ORDERS / 5 and rejected
    assert not funded & {order["owner_address"] for order in blamed}
    assert "unexpected_error" not in exchange.matcher.log
