"""Orders become fills that the chain made."""

import time

import pytest

from surefill.devnet.venue import FEE_SUBACCOUNT
from surefill_infra.evm.values import ONE
from surefill_matcher.interface.client import MatcherClient
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml, to_wei
from tests.matcher.test_intake import OTHER, SESSION_KEY
from tests.support.chain import FINALITY_BLOCKS
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_taker_settles_its_makers_together_at_their_prices_up_to_a_bound(cluster, net):
    exchange = await RunningMatcher.open(cluster, MAX_MAKERS_PER_MATCH=3)
    net.register_session_key(SESSION_KEY.address, net.traders[3].address)
    makers = [
        await exchange.place_order(0, "sell", 101, 1),
        await exchange.place_order(net.create_wallet(net.traders[2]), "sell", "100.5", 1),
        await exchange.place_order(3, "sell", 101, "0.25", session_key=SESSION_KEY),
        await exchange.place_order(4, "sell", 102, 10),
    ]
    taker = await exchange.place_order(1, "buy", 103, 3)
    assert (taker["filled_amount"], taker["reserved_amount"]) == ("0", "3")
    trades = await exchange.assert_matches_chain(taker, *makers, trades=4)
    assert {(t["maker_order_id"], t["price"], t["size"], t["aggressor_side"]) for t in trades} == {
        (makers[index]["order_id"], price, size, "buy")
        for index, price, size in ((1, "100.5", "1"), (0, "101", "1"), (2, "101", "0.25"), (3, "102", "0.75"))
    }
    assert len({trade["settlement_id"] for trade in trades}) == 2
    assert await exchange.get_book() == [[], [("102", "9.25")]]

    newest = await exchange.matcher.get("/v1/trades", symbol=SYMBOL, limit=3)
    older_page = await exchange.matcher.get("/v1/trades", before_trade_id=newest["next_before_trade_id"])
    assert (newest["trades"] + older_page["trades"], older_page["next_before_trade_id"]) == (
        trades[::-1],
        None,
    )
    page = await exchange.matcher.get("/v1/audit/fills", limit=3, headers=OPERATOR_HEADERS)
    assert (
        page["fills"][0]["taker"]["nonce"] == taker["nonce"] and page["next_cursor"] == trades[2]["trade_id"]
    )

    async def are_all_final():
        return all(trade["final"] for trade in await exchange.get_trades())

    assert not any(trade["final"] for trade in trades)
    exchange.chain.mine(FINALITY_BLOCKS)
    await wait_until(are_all_final)
    assert await exchange.get_alerts() == set()


async def test_each_market_has_its_own_book_and_fees_which_equal_the_chains_to_the_wei(
    cluster, net, tmp_path
):
    fine_market = {"tick": "0.000000001", "lot": "0.000000000001", "maker_fee_bps": "2.5", "taker_fee_bps": 7}
    (tmp_path / "two.toml").write_text(
        format_market_toml(SYMBOL, net.asset) + format_market_toml("FINE", OTHER, sub_id=7, **fine_market)
    )
    exchange = await RunningMatcher.open(cluster, MARKETS_FILE=tmp_path / "two.toml")
    buyer, seller = (trader.subaccount_id for trader in net.traders[:2])
    net.set_balance(seller, OTHER, ONE, sub_id=7)
    before = [net.balance(account, "quote") for account in (buyer, seller, FEE_SUBACCOUNT)]
    await exchange.place_order(2, "buy", 200, 1)
    async with exchange.create_client(0) as maker, exchange.create_client(1) as taker:
        await maker.place("FINE", "buy", price="33.333333337", size="0.777777777777")
        await taker.place("fine", "sell", price="30", size="0.777777777777")
    [trade] = await exchange.assert_matches_chain(trades=1)
    quote = to_wei("33.333333337") * to_wei("0.777777777777") // ONE
    maker_fee, capped_fee = quote * 25 // 100_000, to_wei("0.021") * to_wei("0.777777777777") // ONE
    assert (to_wei(trade["maker_fee"]), to_wei(trade["taker_fee"])) == (maker_fee, capped_fee)
    after = [net.balance(account, "quote") for account in (buyer, seller, FEE_SUBACCOUNT)]
    changes = [new - old for old, new in zip(before, after, strict=True)]
    assert changes == [-quote - maker_fee, quote - capped_fee, maker_fee + capped_fee]
    assert (await exchange.get_book(), await exchange.get_trades(symbol=SYMBOL)) == ([[("200", "1")], []], [])


async def test_post_only_self_trade_ioc_and_expired_orders_are_cancelled_with_a_reason(exchange):
    maker = await exchange.place_order(0, "sell", 100, 1)
    short_lived = await exchange.place_order(2, "sell", 110, 1, expiry=int(time.time()) + 3)
    assert (await exchange.place_order(1, "buy", 100, 1, extra={"post_only": True}))[
        "cancel_reason"
    ] == "post_only"
    assert (await exchange.place_order(0, "buy", 100, 1))["cancel_reason"] == "self_trade"
    immediate = await exchange.place_order(1, "buy", 100, 3, extra={"time_in_force": "ioc"})
    await exchange.wait_for_order(immediate, filled=1, cancelled=2, status="cancelled", cancel_reason="ioc")
    await exchange.wait_for_order(short_lived, cancelled=1, cancel_reason="expired")
    await exchange.assert_matches_chain(maker, immediate, trades=1)
    assert await exchange.get_book() == [[], []]


async def test_an_open_reservation_blocks_only_its_amount_and_survives_a_cancel(exchange, net):
    exchange.chain.pause_automine()
    maker, first = await exchange.place_pair()
    await exchange.wait_for_pooled_reservation()
    second = await exchange.place_order(2, "buy", 100, 2)
    await exchange.wait_for_order(maker, filled=0, reserved=3, remaining=7)
    assert (await exchange.get_book(), await exchange.get_trades()) == ([[], [("100", "7")]], [])
    assert [r["size"] for r in await exchange.get_reservations()] == ["1", "2"]
    assert (await exchange.cancel(maker, net.traders[0].signer))["order"]["cancelled_amount"] == "7"
    net.set_balance(net.traders[1].subaccount_id, "quote", 0)
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(maker, first, second, trades=1)
    await exchange.wait_for_order(maker, filled=2, remaining=0, cancelled=8)
    await exchange.wait_for_order(first, filled=0, cancel_reason="insufficient_funds")


async def test_the_client_trades_for_a_wallet(exchange, net):
    wallet = net.create_wallet(net.traders[2])
    options = {"key": wallet.key, "subaccount_id": wallet.subaccount_id, "wallet": wallet.address}
    async with MatcherClient(exchange.matcher.url, **options) as client:
        order = await client.place(SYMBOL, "buy", price="99.5", size=2)
        await exchange.place_order(0, "sell", 99, "0.5")
        await exchange.assert_matches_chain(trades=1)
        assert (await client.trades(SYMBOL)).trades[0].price == to_wei("99.5")
        assert (await client.book(SYMBOL)).bids[0].size == to_wei("1.5")
        assert await client.cancel_all() == 1
        assert (await client.order(order.order_id)).filled_amount == to_wei("0.5")


async def test_each_market_settles_through_its_own_trade_module(cluster, net, tmp_path):
    modules = net.trade_module, net.add_trade_module()
    markets = format_market_toml("FIRST", net.asset) + format_market_toml(
        "SECOND", net.asset, module=modules[1]
    )
    (tmp_path / "modules.toml").write_text(markets)
    both = {"TRADE_MODULE_ADDRESS": ",".join(modules)}
    exchange = await RunningMatcher.open(
        cluster, with_executor=False, MARKETS_FILE=tmp_path / "modules.toml", **both
    )
    await exchange.executor.start(**both)
    asks = [
        await exchange.place_order(0, "sell", price, 5, module=m)
        for price, m in zip((99, 100), modules, strict=True)
    ]
    await exchange.place_order(1, "buy", 100, 2, module=modules[1])
    await exchange.place_order(1, "buy", 100, 1, module=modules[0])
    trades = await exchange.assert_matches_chain(trades=2)
    assert {(trade["symbol"], trade["price"]) for trade in trades} == {("FIRST", "99"), ("SECOND", "100")}
    filled = [
        net.filled(ask["owner_address"], int(ask["nonce"]), m) for ask, m in zip(asks, modules, strict=True)
    ]
    assert filled == [ONE, 2 * ONE]

    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    reply = await exchange.matcher.post(
        "/v1/orders", exchange.build_order_body(2, "buy", 100, 1, module=modules[1])
    )
    assert reply.status == 409 and "insufficient_funds" in reply["error"]
