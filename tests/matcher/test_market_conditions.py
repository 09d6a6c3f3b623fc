"""Price bands, stale feeds, caps and increments on the reference venue: none counts against a trader."""

import asyncio
import json
from functools import partial

import pytest

from surefill_contracts.abi import compute_selector, declare_entry
from surefill_infra.evm.values import ONE, to_hex
from tests.commands.deployment import run_surefill
from tests.matcher.running import IOC, SYMBOL, RunningMatcher, format_market_toml
from tests.matcher.test_risk_manager import create_unfunded_traders
from tests.matcher.test_unknown_outcomes import list_posted_ids
from tests.support.node_faults import SIMULATIONS
from tests.support.node_proxy import RpcErrorReply
from tests.support.service import OPERATOR_TOKEN
from tests.support.waiting import wait_until as wait_until

FUTURE = "BASE-PERP"
POST_ONLY = {"post_only": True}


@pytest.fixture
async def exchange(cluster, net, tmp_path):
    """A spot market, and a future that is the default. Its lot is a tenth of the venue's increment."""
    asset = net.set_margined_market(FUTURE)
    markets_file = tmp_path / "markets.toml"
    markets_file.write_text(
        format_market_toml(FUTURE, asset, lot="0.0001") + format_market_toml(SYMBOL, net.asset)
    )
    exchange = await RunningMatcher.open(cluster, MARKETS_FILE=markets_file)
    exchange.asset, exchange.markets_file = asset, markets_file
    exchange.build_order_body = partial(exchange.build_order_body, asset=asset)
    return exchange


def set_index(exchange, index):
    exchange.net.set_price_band(exchange.asset, index * 97 * ONE // 100, index * 103 * ONE // 100)


async def assert_fills(exchange, *arguments, **terms):
    await exchange.wait_for_order(await exchange.place_order(*arguments, extra=IOC, **terms), status="filled")


async def assert_nobody_blamed(exchange, *resting_orders):
    report = await exchange.get_owners()
    assert (report["owners"], report["wasted_gas"]) == ([], 0)
    for order in resting_orders:
        assert (await exchange.get_order(order))["cancel_reason"] is None
    assert "unexpected_error" not in exchange.matcher.log


async def run_command(exchange, *arguments):
    settings = {"MATCHER_URL": exchange.matcher.url, "EXECUTOR_URL": exchange.executor.url}
    run = partial(run_surefill, cwd=exchange.markets_file.parent, OPERATOR_TOKEN=OPERATOR_TOKEN, **settings)
    return json.loads((await asyncio.to_thread(run, *arguments, "--json")).out)


async def is_halted(exchange, symbol=FUTURE):
    return (await exchange.matcher.get("/v1/ticker", symbol=symbol))["halted"]


async def wait_for_alert(exchange, name):
    async def get_causes():
        return [a["cause"] for a in (await exchange.matcher.get("/healthz"))["alerts"] if a["name"] == name]

    return (await wait_until(get_causes))[0]


async def wait_for_no_alerts(exchange):
    async def has_no_alerts():
        return not await exchange.get_alerts()

    await wait_until(has_no_alerts)


async def test_an_ask_outside_the_band_is_skipped_until_the_band_reaches_it(exchange):
    set_index(exchange, 100)
    low_ask, ask = (
        await exchange.place_order(2, "sell", 90, "0.001"),
        await exchange.place_order(0, "sell", 101, 10),
    )
    await exchange.wait_for_order(await exchange.place_order(1, "buy", 101, 1), filled=1)
    assert not await is_halted(exchange)

    # A restart clears the backoff. A post-only bid rediscovers it, instead of being cancelled.
    exchange.matcher.kill()
    await exchange.matcher.start()
    bid = await exchange.place_order(3, "buy", 99, 1, extra=POST_ONLY)
    await assert_fills(exchange, 1, "buy", 101, 1)
    await assert_nobody_blamed(exchange, low_ask, ask, bid)
    await exchange.cancel(bid, exchange.net.traders[3].signer)

    crossing_bid = await exchange.place_order(4, "buy", 91, "0.001")
    set_index(exchange, 91)
    for order in (low_ask, crossing_bid):
        await exchange.wait_for_order(order, status="filled")
    assert not await exchange.get_alerts()


@pytest.mark.slow
async def test_out_of_band_asks_of_an_empty_account_at_many_prices_stop_no_funded_buyer(exchange, net):
    set_index(exchange, 100)
    [unfunded] = create_unfunded_traders(net, 1)
    for cents in range(9000, 9100):
        await exchange.place_order(unfunded, "sell", f"{cents / 100:.2f}", 1)
    ask = await exchange.place_order(0, "sell", 101, 10)
    for buyer in range(1, 5):
        await assert_fills(exchange, buyer, "buy", 10**6, 1)
    assert len(set(list_posted_ids(exchange.executor_proxy))) < 15
    await assert_nobody_blamed(exchange, ask)


@pytest.mark.slow
async def test_when_the_index_moves_a_makers_orders_stay_and_those_in_the_band_trade(exchange):
    set_index(exchange, 100)
    bids = [await exchange.place_order(0, "buy", price, 1) for price in (102, 101, 100, 99)]
    set_index(exchange, 98)
    await assert_fills(exchange, 1, "sell", 99, 1)
    assert [(await exchange.get_order(bid))["filled_amount"] for bid in bids] == ["0", "0", "1", "0"]
    # The band jumps past the skipped range: its edge still fails, but prices beyond it are valid.
    set_index(exchange, 105)
    await exchange.wait_for_order(await exchange.place_order(1, "sell", 102, 1), status="filled")
    resting_ask = await exchange.place_order(1, "sell", 101, 1)
    set_index(exchange, 100)
    await exchange.wait_for_order(resting_ask, status="filled")
    await assert_nobody_blamed(exchange, *bids)


async def test_a_stale_feed_halts_its_market_alerts_and_resumes_automatically(exchange, net):
    asks = [await exchange.place_order(maker, "sell", 101, 10) for maker in (0, 2, 3)]
    net.set_feed_stale(exchange.asset, True)
    bid = await exchange.place_order(1, "buy", 101, 1)
    assert "BLF_DataTooOld" in await wait_for_alert(exchange, "market_halted")
    assert await is_halted(exchange) and not await is_halted(exchange, SYMBOL)
    assert (await exchange.place_order(4, "buy", 101, 1, extra=IOC))["cancel_reason"] == "market_halted"

    # An operator's resume matches the book again, and the halt returns while its cause remains.
    assert (await exchange.matcher.post("/v1/markets/resume", {"symbol": FUTURE})).status in (401, 403)
    posted_count = len(set(list_posted_ids(exchange.executor_proxy)))
    assert (await run_command(exchange, "resume", "--market", FUTURE.lower()))["was_halted"]
    await wait_until(lambda: len(set(list_posted_ids(exchange.executor_proxy))) > posted_count)
    await wait_until(partial(is_halted, exchange))

    net.set_feed_stale(exchange.asset, False)
    await exchange.wait_for_order(bid, filled=1)
    await wait_for_no_alerts(exchange)
    await assert_nobody_blamed(exchange, *asks)


@pytest.mark.slow
async def test_a_stale_feed_of_another_market_skips_only_the_accounts_that_hold_it(exchange, net):
    await exchange.place_order(0, "sell", 100, 1)
    await assert_fills(exchange, 5, "buy", 100, 1)
    place_spot = partial(exchange.place_order, asset=net.asset)
    holder_ask, ask = await place_spot(0, "sell", 100, 10), await place_spot(2, "sell", 101, 10)
    net.set_feed_stale(exchange.asset, True)
    for buyer in (1, 3, 4):
        await assert_fills(exchange, buyer, "buy", 101, 1, asset=net.asset)
    assert "BLF_DataTooOld" in await wait_for_alert(exchange, "orders_skipped")
    assert (await exchange.get_owners())["failures"] == {"backed_off": 1}

    bid = await place_spot(1, "buy", 100, 1)
    net.set_feed_stale(exchange.asset, False)
    await exchange.wait_for_order(bid, filled=1)
    await wait_for_no_alerts(exchange)
    await assert_nobody_blamed(exchange, holder_ask, ask)


@pytest.mark.slow
async def test_at_the_cap_reducing_trades_fill_even_behind_empty_accounts(exchange, net):
    await exchange.place_order(0, "sell", 100, 5)
    await assert_fills(exchange, 1, "buy", 100, 5)
    net.set_margined_market(FUTURE, open_interest_cap=5 * ONE)
    opening_orders = (
        await exchange.place_order(2, "sell", 100, 3),
        await exchange.place_order(3, "buy", 100, 3),
    )
    assert "BM_AssetCapExceeded" in await wait_for_alert(exchange, "orders_skipped")
    await assert_fills(exchange, 1, "sell", 100, 1)
    await assert_fills(exchange, 0, "buy", 100, 1)

    # Their funds are removed after intake, which could otherwise prove the shortfall against a holder.
    empty_traders = create_unfunded_traders(net, 6)
    for trader, (side, price) in zip(empty_traders, [("buy", 101), ("sell", 99)] * 3, strict=True):
        net.set_balance(trader.subaccount_id, "quote", 100 * ONE)
        await exchange.place_order(trader, side, price, 1)
        net.set_balance(trader.subaccount_id, "quote", 0)
    await assert_fills(exchange, 1, "sell", 100, 1)
    await assert_fills(exchange, 0, "buy", 100, 1)
    assert not await is_halted(exchange)
    blamed = {owner["owner_address"] for owner in (await exchange.get_owners())["owners"]}
    assert blamed <= {trader.address for trader in empty_traders}
    for order in opening_orders:
        await exchange.wait_for_order(order, status="open", filled=2)


@pytest.mark.slow
async def test_an_order_off_the_venues_increment_fails_alone_and_doctor_names_the_lot(exchange):
    odd_ask, ask = (
        await exchange.place_order(2, "sell", 99, "0.0005"),
        await exchange.place_order(0, "sell", 100, 10),
    )
    await assert_fills(exchange, 1, "buy", 100, 1)
    odd_bid = await exchange.place_order(3, "buy", 100, "1.0005")
    assert "lot = 0.0001 in MARKETS_FILE" in await wait_for_alert(exchange, "lot_invalid")
    await assert_fills(exchange, 4, "buy", 100, 1)
    await exchange.wait_for_order(ask, filled=2, remaining=8)
    assert not await is_halted(exchange)
    await assert_nobody_blamed(exchange, odd_ask, odd_bid, ask)

    checks = (await run_command(exchange, "doctor"))["checks"]
    [check] = [check for check in checks if check["name"] == "markets"]
    assert check["result"] == "failed" and "lot = 0.0001 in MARKETS_FILE" in check["detail"]
    exchange.markets_file.write_text(exchange.markets_file.read_text().replace("0.0001", "0.001"))
    await wait_for_no_alerts(exchange)


@pytest.mark.slow
async def test_an_unknown_error_skips_one_account_and_is_named_by_error_abi_files(
    cluster, net, node, tmp_path
):
    (abi_file := tmp_path / "errors.json").write_text(
        json.dumps([declare_entry("error", "XX_AccountFrozen")])
    )
    exchange = await RunningMatcher.open(cluster, with_executor=False, ERROR_ABI_FILES=abi_file)
    await exchange.executor.start(RPC_URL=node.url)
    frozen_ask, ask = (
        await exchange.place_order(2, "sell", 99, 10),
        await exchange.place_order(0, "sell", 100, 10),
    )

    async def revert_trades_of_frozen_owner(call, forward):
        if net.traders[2].address[2:] not in str(call.params):
            return await forward(call)
        if call.method == "eth_simulateV1":
            raise RpcErrorReply("the method does not exist", -32601)
        if "to" not in call.params[0]:  # A read through the Lens.
            return await forward(call)
        raise RpcErrorReply("execution reverted", 3, to_hex(compute_selector("XX_AccountFrozen()")))

    for proxy in (node, exchange.node):
        proxy.on(SIMULATIONS, revert_trades_of_frozen_owner)
    await assert_fills(exchange, 1, "buy", 100, 1)
    assert "XX_AccountFrozen" in await wait_for_alert(exchange, "orders_skipped")
    bid = await exchange.place_order(3, "buy", 99, 1)
    for proxy in (node, exchange.node):
        proxy.clear_rules()
    await exchange.wait_for_order(bid, filled=1)
    await assert_nobody_blamed(exchange, frozen_ask, ask)
