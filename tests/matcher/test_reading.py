"""The HTTP read routes and their access control."""

import asyncio
import sys
import time
from contextlib import aclosing

import pytest

from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import to_hex
from surefill_matcher.interface import messages
from surefill_matcher.interface.client import MatcherClient, Refused
from surefill_matcher.interface.wire import OWNER_HEADER
from tests.matcher.running import SYMBOL, RunningMatcher, to_wei
from tests.matcher.test_corrections import place_pooled_pair
from tests.support.releases import extract_release
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

SESSION_KEY = Key(b"\x07" * 32)


async def read_all_pages(read, name, **query):
    found, cursor = [], None
    while True:
        page = await read(cursor=cursor, **query)
        found += getattr(page, name)
        if (cursor := page.next_cursor) is None:
            return found


@pytest.mark.stores
async def test_an_owner_pages_through_its_orders_and_fills_and_the_market_shows_them(cluster, store):
    exchange = await RunningMatcher.open(cluster)
    async with exchange.create_client(0) as client, exchange.create_client(1) as other:
        assert (await client.ticker(SYMBOL)).last_price is None
        ask = await client.place(SYMBOL, "sell", price=102, size=3, order_id="quote-1")
        with pytest.raises(Refused, match="no order"):
            await other.order("quote-1")
        await other.place(SYMBOL, "buy", price=102, size=1)
        await exchange.assert_matches_chain(trades=1)
        assert (await other.order("quote-1")).filled_amount == to_wei(1)
        await other.place(SYMBOL, "buy", price=100, size=5)
        sale = await client.place(SYMBOL, "sell", price=99, size=2)
        await exchange.assert_matches_chain(trades=2)
        cancelled = await client.cancel(await client.place(SYMBOL, "sell", price=105, size=1))

        orders = await read_all_pages(client.orders, "orders", limit=2)
        assert [order.order_id for order in orders] == [cancelled.order_id, sale.order_id, ask.order_id]
        assert (
            await read_all_pages(client.orders, "orders", symbol=SYMBOL.lower(), status="open", limit=1)
            == orders[2:]
        )
        fills = await read_all_pages(client.fills, "fills", limit=1)
        assert [(f.order_id, f.role, f.side, f.price, f.size) for f in fills] == [
            (sale.order_id, "taker", "sell", to_wei(100), to_wei(2)),
            (ask.order_id, "maker", "sell", to_wei(102), to_wei(1)),
        ]
        assert [(f.role, f.side) for f in (await other.fills(SYMBOL)).fills] == [
            ("maker", "buy"),
            ("taker", "buy"),
        ]

        async def find_updated_ticker():
            return (ticker := await client.ticker(SYMBOL)).trades_24h == 2 and ticker

        assert (await wait_until(find_updated_ticker)).model_dump(mode="json") == {
            "symbol": SYMBOL,
            "halted": False,
            "best_bid": {"price": "100", "size": "3"},
            "best_ask": {"price": "102", "size": "2"},
            "last_price": "100",
            "open_24h": "102",
            "high_24h": "102",
            "low_24h": "100",
            "volume_24h": "3",
            "quote_volume_24h": "302",
            "trades_24h": 2,
        }
        candles = (await client.candles(SYMBOL, "1h")).candles
        assert (candles[-1].open, candles[0].close, sum(c.volume for c in candles)) == (
            to_wei(102),
            to_wei(100),
            to_wei(3),
        )


async def test_only_the_owner_reads_an_order_that_has_not_traded(matcher_only, net):
    owner, other_trader = net.traders[:2]
    order, valid_expiry = (
        await matcher_only.place_order(0, "sell", 100, 1, extra={"order_id": "1"}),
        int(time.time()) + 600,
    )
    net.register_session_key(SESSION_KEY.address, owner.address)

    def build_owner_header(key, address=owner.address, expiry=valid_expiry):
        signature = to_hex(key.sign(messages.hash_read_orders(matcher_only.separator, address, expiry)))
        return {OWNER_HEADER: f"{address}:{expiry}:{signature}"}

    async def send_get(path, headers):
        return await matcher_only.matcher.request("GET", path, headers=headers)

    for headers, status in (
        ({}, 404),
        (build_owner_header(other_trader.signer, other_trader.address), 404),
        (build_owner_header(other_trader.signer), 403),
        (build_owner_header(owner.signer, expiry=valid_expiry - 601), 400),
        (build_owner_header(owner.signer, expiry=valid_expiry * 1000), 400),
        ({OWNER_HEADER: "a:b:c"}, 400),
    ):
        hidden, absent = await send_get("/v1/orders/1", headers), await send_get("/v1/orders/2", headers)
        assert (hidden.status, hidden.text) == (status, absent.text)
    for path in ("/v1/orders", "/v1/fills"):
        assert [(await send_get(path, h)).status for h in ({}, build_owner_header(other_trader.signer))] == [
            401,
            403,
        ]
    assert (await send_get("/v1/orders", build_owner_header(other_trader.signer, other_trader.address)))[
        "orders"
    ] == []
    assert (await send_get("/v1/orders/1", build_owner_header(owner.signer))).body == order
    assert (await send_get("/v1/audit/orders/1", OPERATOR_HEADERS)).body == order
    assert (await send_get("/v1/audit/orders/1", {})).status == 401
    async with MatcherClient(matcher_only.matcher.url, key=SESSION_KEY, owner=owner.address) as client:
        assert (await client.orders()).orders == [await client.order("1")]


async def test_unknown_parameters_are_rejected_and_only_allowed_origins_get_cors(cluster):
    matcher = (await RunningMatcher.open(cluster, with_executor=False, ALLOWED_HOSTS="app.example")).matcher
    for query, field in (
        ("trades?owner_address=0x11", "owner_address"),
        ("trades?limit=1&limit=2", "limit"),
        ("markets?symbol=", "symbol"),
        ("audit/log?after=1", "after"),
        ("candles?interval=2m", "interval"),
        ("candles?interval=1M", "interval"),
        ("candles?before=1799076000000", "before"),
    ):
        reply = await matcher.request("GET", f"/v1/{query}", headers=OPERATOR_HEADERS)
        assert (reply.status, reply["field"]) == (400, field)

    for origin, statuses, allowed in (
        ("https://app.example", [204, 200, 400], "https://app.example"),
        ("https://app.example.net", [405, 403, 403], None),
        ("null", [405, 403, 403], None),
    ):
        replies = [
            await matcher.request(method, path, headers={"Origin": origin})
            for method, path in (("OPTIONS", "/v1/orders"), ("GET", "/v1/book"), ("POST", "/v1/orders"))
        ]
        assert [reply.status for reply in replies] == statuses
        assert {reply.headers.get("Access-Control-Allow-Origin") for reply in replies} == {allowed}
        if allowed:
            assert replies[0].headers["Access-Control-Allow-Headers"] == f"Content-Type, {OWNER_HEADER}"


@pytest.mark.slow
async def test_a_reorged_trade_leaves_the_ticker_and_the_snapshot(exchange):
    *_, competing_tx = await place_pooled_pair(exchange)
    async with exchange.create_client(1) as client:

        async def has_trade_count(count):
            async with aclosing(client.stream("trades")) as stream:
                ticker, snapshot = await client.ticker(SYMBOL), await anext(stream)
            return (ticker.trades_24h, len(snapshot.trades), bool(ticker.last_price)) == (count,) * 3

        assert await has_trade_count(0)
        exchange.chain.mine()
        await wait_until(lambda: has_trade_count(1))
        exchange.chain.reorg(exchange.chain.head, competing_tx)
        await wait_until(lambda: has_trade_count(0))


@pytest.mark.slow
async def test_a_trader_who_still_has_the_client_of_the_last_release_keeps_trading(
    matcher_only, net, tmp_path
):
    program = """if True:
        import asyncio, sys
        from surefill.matcher import MatcherClient
        async def main(url, key, account):
            async with MatcherClient(url, key=key, subaccount_id=int(account)) as client:
                order = await client.place("BASE-QUOTE", "buy", price=1, size=2)
                assert await client.order(order.order_id) == order
                assert (await anext(client.stream("orders"))).orders == [order]
                snapshot = await anext(client.stream("book"))
                assert snapshot.bids == (await client.book("BASE-QUOTE")).bids != []
                print(await client.cancel_all())
        asyncio.run(main(*sys.argv[1:]))"""
    arguments = matcher_only.matcher.url, net.traders[0].key, str(net.traders[0].subaccount_id)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        program,
        *arguments,
        cwd=extract_release("0.2.0", tmp_path),
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await process.communicate())[0] == b"1\n"
