"""Failure attribution on a margined market, where either side causes the same error."""

from functools import partial

import pytest

from surefill_infra.evm.values import ONE
from tests.matcher.running import RunningMatcher, format_market_toml

PERP = "BASE-PERP"


@pytest.fixture
async def perp(cluster, net, tmp_path):
    asset = net.set_margined_market(PERP)
    (tmp_path / "perp.toml").write_text(format_market_toml(PERP, asset))
    exchange = await RunningMatcher.open(cluster, MARKETS_FILE=tmp_path / "perp.toml")
    exchange.build_order_body = partial(exchange.build_order_body, asset=asset)
    return exchange


def set_cash_only(net, trader_index, quote):
    net.set_balance(net.traders[trader_index].subaccount_id, "base", 0)
    net.set_balance(net.traders[trader_index].subaccount_id, "quote", quote * ONE)


async def test_the_side_without_margin_is_cancelled_and_the_other_keeps_its_priority(perp, net):
    # A position of 10 needs a margin of 100. Trader 1 has exactly that, so a worse price would fail.
    set_cash_only(net, 1, 100)
    cases = [("sell", 0, 0), ("buy", 0, 0), ("sell", 99, 0), ("buy", 99, 0), ("sell", 0, 1), ("buy", 0, 1)]
    for trader_index, (side, cash, counterparty) in enumerate(cases, 2):
        underfunded = await perp.place_order(trader_index, side, 100, 10)
        set_cash_only(net, trader_index, cash)
        funded = await perp.place_order(counterparty, "buy" if side == "sell" else "sell", 100, 10)
        await perp.wait_for_order(underfunded, cancel_reason="insufficient_funds")
        await perp.wait_for_order(funded, status="open", remaining=10)
        await perp.cancel(funded, net.traders[counterparty].signer)

    rejection = await perp.matcher.post("/v1/orders", perp.build_order_body(2, "sell", 100, 10))
    assert rejection.status == 409 and "SRM_PortfolioBelowMargin" in rejection["error"]
    await perp.assert_matches_chain(
        await perp.place_order(1, "buy", 100, 10), await perp.place_order(0, "sell", 100, 10), trades=1
    )


async def test_a_trade_that_exceeds_the_cap_blames_nobody_and_a_smaller_one_fills(perp, net):
    net.set_margined_market(PERP, open_interest_cap=5 * ONE)
    ask, bid = await perp.place_order(0, "sell", 100, 10), await perp.place_order(1, "buy", 100, 10)
    await perp.wait_for_alert("orders_skipped")
    await perp.assert_matches_chain(await perp.place_order(2, "buy", 100, 5), trades=1)
    net.set_margined_market(PERP)
    await perp.assert_matches_chain(ask, bid, trades=2)
    assert (await perp.get_owners())["owners"] == []
