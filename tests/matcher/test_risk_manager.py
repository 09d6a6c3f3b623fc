"""Traders that cannot or will not settle, against the real executor and chain."""

from dataclasses import replace

import pytest

from surefill.devnet import Trader
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.domain.wallets import BUDGET_GAS
from tests.matcher.running import IOC, SYMBOL, RunningMatcher, format_market_toml
from tests.matcher.test_unknown_outcomes import list_posted_ids
from tests.support.contracts import create_gas_burning_wallet, create_gas_sensitive_wallet
from tests.support.node_faults import SIMULATIONS
from tests.support.node_proxy import RpcErrorReply
from tests.support.waiting import wait_until

REJECTS_WHEN_MINED = "0x3a15631626ba7e0260e01b60005260206000f3"
"""Bytecode that returns the ERC-1271 magic value only if the gas price is zero."""


@pytest.fixture
async def feeless_exchange(cluster, node):
    """The executor's node ignores fees in simulations, so a wallet can recognize them by the gas price."""

    def remove_fees(value):
        if isinstance(value, dict):
            return {k: remove_fees(v) for k, v in value.items() if k != "gasPrice" and "FeePerGas" not in k}
        return list(map(remove_fees, value)) if isinstance(value, list | tuple) else value

    async def forward_without_fees(call, forward):
        return await forward(replace(call, params=remove_fees(call.params)))

    node.on(SIMULATIONS, forward_without_fees)
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    await exchange.executor.start(RPC_URL=node.url)
    return exchange


def create_unfunded_traders(net, count):
    """Return `count` traders, each with a subaccount and no funds."""
    secrets = [(10**9 + number).to_bytes(32) for number in range(count)]
    owners = [Key(secret).address for secret in secrets]
    return list(map(Trader, map(to_hex, secrets), owners, net.create_subaccounts(owners)))


async def test_an_unfunded_order_is_rejected_with_the_reason_until_its_account_is_funded(exchange, net):
    await exchange.place_order(0, "sell", 100, 10)
    [unfunded] = create_unfunded_traders(net, 1)
    bodies = (
        exchange.build_order_body(unfunded, "sell", 99, 1),
        exchange.build_order_body(unfunded, "buy", 100, 10),
    )
    for body, expected in zip(bodies, ("sell 1 at 99", "buy 10 at 100"), strict=True):
        reply = await exchange.matcher.post("/v1/orders", body)
        assert (reply.status, reply["field"]) == (409, "action_json.subaccount_id")
        assert expected in reply["error"] and "TM_InsufficientBalance" in reply["error"]
    # No counterparty could deliver this size, so the check uses a part of it.
    net.set_balance(unfunded.subaccount_id, "quote", 200 * ONE)
    assert (
        await exchange.matcher.post("/v1/orders", exchange.build_order_body(unfunded, "buy", 100, 10**15))
    ).status == 409
    assert await exchange.get_book() == [[], [("100", "10")]] and not list_posted_ids(exchange.executor_proxy)

    # A limit far through the book is checked at the price that it would trade at.
    await exchange.assert_matches_chain(
        await exchange.place_order(unfunded, "buy", 10**6, 2, extra=IOC), trades=1
    )


@pytest.mark.slow
async def test_takers_fill_past_many_drained_accounts(exchange, net):
    honest, drained_traders = await exchange.place_order(0, "sell", 100, 10), create_unfunded_traders(net, 30)
    for trader in drained_traders:
        net.set_balance(trader.subaccount_id, "base", ONE)
        await exchange.place_order(trader, "sell", 99, 1)
        net.set_balance(trader.subaccount_id, "base", 0)
    taker = await exchange.place_order(1, "buy", 100, 1)
    await exchange.wait_for_order(taker, filled=1)
    assert await exchange.get_book() == [[], [("100", "9")]]
    assert len(set(list_posted_ids(exchange.executor_proxy))) < len(drained_traders) / 2
    await exchange.assert_matches_chain(honest, trades=1)


async def test_a_seller_with_funds_for_one_of_many_matches_wastes_no_gas_and_blocks_no_fill(exchange, net):
    underfunded, honest = (
        await exchange.place_order(2, "sell", 99, 100),
        await exchange.place_order(0, "sell", 100, 100),
    )
    net.set_balance(net.traders[2].subaccount_id, "base", ONE)
    exchange.chain.pause_automine()
    takers = [await exchange.place_order(1, "buy", 100, 1, extra=IOC)]
    await exchange.wait_for_pooled_reservation()
    takers += [await exchange.place_order(1, "buy", 100, 1, extra=IOC) for _ in range(5)]
    await exchange.wait_for_order(underfunded, reserved=6)
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 1
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(underfunded, honest, *takers, trades=6)
    await exchange.wait_for_order(underfunded, filled=1, cancel_reason="insufficient_funds")
    report = await exchange.get_owners()
    assert [owner["owner_address"] for owner in report["owners"]] == [net.traders[2].address]
    assert report["wasted_gas"] == 0


async def test_an_exactly_funded_seller_is_not_blamed_for_an_unreported_fill(exchange, net):
    net.set_balance(net.traders[2].subaccount_id, "base", 2 * ONE)
    ask = await exchange.place_order(2, "sell", 100, 2)
    exchange.chain.pause_automine()
    await exchange.place_order(1, "buy", 100, 1)
    await exchange.wait_for_pooled_reservation()
    exchange.executor.suspend_process()
    exchange.chain.mine()
    calls = exchange.node.count("eth_call")
    await exchange.place_order(1, "buy", 100, 1)
    await wait_until(lambda: exchange.node.count("eth_call") > calls + 4)
    exchange.executor.resume_process()
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(ask, trades=2)


@pytest.mark.slow
async def test_a_buyer_with_funds_for_one_of_its_markets_wastes_no_gas_and_blocks_no_fill(
    cluster, net, tmp_path
):
    symbols = [SYMBOL, "SECOND", "THIRD"]
    markets = (format_market_toml(symbol, net.asset, sub_id=sub_id) for sub_id, symbol in enumerate(symbols))
    (tmp_path / "three.toml").write_text("".join(markets))
    exchange = await RunningMatcher.open(cluster, MARKETS_FILE=tmp_path / "three.toml")
    net.set_balance(net.traders[2].subaccount_id, "quote", 101 * ONE)
    for sub_id in range(3):
        net.set_balance(net.traders[1].subaccount_id, "base", 1000 * ONE, sub_id=sub_id)
        await exchange.place_order(0, "buy", 100, 10, sub_id=sub_id)
        await exchange.place_order(2, "buy", 101, 1, sub_id=sub_id)
    exchange.chain.pause_automine()
    takers = [await exchange.place_order(1, "sell", 100, 1, sub_id=sub_id, extra=IOC) for sub_id in range(3)]
    await exchange.place_order(4, "sell", 102, 1)
    unrelated = await exchange.place_order(5, "buy", 102, 1)

    async def is_unrelated_match_sent():
        last = (await exchange.get_reservations())[-1]
        return last["taker_order_id"] == unrelated["order_id"] and last["tx_hash"]

    await wait_until(is_unrelated_match_sent)
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(*takers, trades=4)
    assert (await exchange.get_owners())["wasted_gas"] == 0

    # A buyer who can pay in all three waits for no block between them.
    exchange.chain.pause_automine()
    posted = len(set(list_posted_ids(exchange.executor_proxy)))
    for sub_id in range(3):
        await exchange.place_order(1, "sell", 100, 1, sub_id=sub_id)
    await wait_until(lambda: len(set(list_posted_ids(exchange.executor_proxy))) == posted + 3)


@pytest.mark.send_modes
@pytest.mark.slow
async def test_gas_burning_wallets_waste_a_bounded_amount_and_affect_no_honest_wallet(
    feeless_exchange, net, send_mode
):
    exchange = feeless_exchange
    await exchange.assert_matches_chain(*await exchange.place_pair(), trades=1)
    honest = await exchange.place_order(net.create_wallet(net.traders[3]), "sell", 99, 100)
    burners = [create_gas_burning_wallet(net, net.traders[2], gas) for gas in (9_000_000, *[700_000] * 9)]
    rejections = []
    for fill_count, wallet in enumerate(burners, 2):
        reply = await exchange.matcher.post("/v1/orders", exchange.build_order_body(wallet, "sell", 98, 10))
        await exchange.assert_matches_chain(
            honest, await exchange.place_order(1, "buy", 100, 1), trades=fill_count
        )
        if reply.status == 201:
            await exchange.wait_for_order(reply["order"], cancel_reason="gas_burned")
        else:
            rejections.append(reply["error"])
    assert rejections and all("session key" in error for error in rejections)
    for alert in ("traders_failing", "new_wallets_refused"):
        await exchange.wait_for_alert(alert)

    report = await exchange.get_owners()
    assert 0 < report["wasted_gas"] < BUDGET_GAS
    exchange.matcher.kill()
    await exchange.matcher.start()
    assert await exchange.get_owners() == report
    for wallet, cause in ((burners[1], "suspended"), (burners[-1], "session key")):
        reply = await exchange.matcher.post("/v1/orders", exchange.build_order_body(wallet, "sell", 99, 1))
        assert reply.status == 409 and cause in reply["error"]
    await exchange.assert_matches_chain(
        await exchange.place_order(net.create_wallet(net.traders[4]), "buy", 100, 1), trades=12
    )


@pytest.mark.slow
async def test_wallets_modified_after_placing_orders_stay_within_the_gas_budget(feeless_exchange, net):
    exchange = feeless_exchange
    await exchange.assert_matches_chain(*await exchange.place_pair(), trades=1)
    wallets = [net.create_wallet(net.traders[2]) for _ in range(10)]
    asks = [await exchange.place_order(wallet, "sell", 99, 1) for wallet in wallets]
    burning = net.rpc(
        "eth_getCode", create_gas_burning_wallet(net, net.traders[2], 700_000).address, "latest"
    )
    for wallet in wallets:
        net.rpc("anvil_setCode", wallet.address, burning)
    await exchange.assert_matches_chain(await exchange.place_order(1, "buy", 100, 1), trades=2)
    reasons = [(await exchange.get_order(ask))["cancel_reason"] for ask in asks]
    assert (reasons[0], reasons[-1]) == ("gas_burned", None)  # The last is skipped, and not cancelled.
    assert (await exchange.get_owners())["wasted_gas"] < BUDGET_GAS


@pytest.mark.send_modes
@pytest.mark.slow
async def test_of_two_new_wallets_in_a_match_only_the_one_that_fails_when_mined_is_blamed(
    feeless_exchange, net, send_mode
):
    exchange = feeless_exchange
    await exchange.assert_matches_chain(*await exchange.place_pair(), trades=1)
    ask = await exchange.place_order(net.create_wallet(net.traders[0]), "sell", 99, 10)
    rejecting_wallet = net.create_wallet(net.traders[2])
    net.rpc("anvil_setCode", rejecting_wallet.address, REJECTS_WHEN_MINED)
    for wallet, reason in (
        (rejecting_wallet, "signature_invalid"),
        (create_gas_burning_wallet(net, net.traders[2], 700_000), "gas_burned"),
    ):
        await exchange.wait_for_order(await exchange.place_order(wallet, "buy", 100, 1), cancel_reason=reason)
    await exchange.assert_matches_chain(
        ask, await exchange.place_order(1, "buy", 100, 1, extra=IOC), trades=2
    )
    await exchange.wait_for_order(ask, status="open", filled=1)


@pytest.mark.slow
async def test_wallets_that_reject_only_in_a_settlement_never_park_an_honest_order(exchange, net):
    ask = await exchange.place_order(net.create_wallet(net.traders[0]), "sell", 100, 10)
    for _ in range(6):
        bid = await exchange.place_order(create_gas_sensitive_wallet(net, net.traders[2]), "buy", 100, 1)
        await exchange.wait_for_order(bid, cancel_reason="signature_invalid")
    taker = await exchange.place_order(1, "buy", 100, 1, extra=IOC)
    await exchange.assert_matches_chain(ask, taker, trades=1)


@pytest.mark.slow
async def test_without_traces_honest_new_wallets_trade_and_burners_are_bounded(feeless_exchange, net):
    exchange = feeless_exchange

    async def reject_trace(call, forward):
        raise RpcErrorReply("debug_traceCall is not available on the free tier", -32600)

    exchange.node.on("debug_traceCall", reject_trace)
    burner_ask = await exchange.place_order(
        create_gas_burning_wallet(net, net.traders[2], 700_000), "sell", 99, 1
    )
    await exchange.place_order(1, "buy", 99, 1, extra=IOC)
    await exchange.wait_for_order(burner_ask, cancel_reason="gas_burned")
    another = exchange.build_order_body(create_gas_burning_wallet(net, net.traders[2]), "sell", 200, 1)
    assert (await exchange.matcher.post("/v1/orders", another))["field"] == "action_json.signer"
    asks = [await exchange.place_order(net.create_wallet(net.traders[0]), "sell", 100, 1) for _ in range(3)]
    await exchange.assert_matches_chain(*asks, await exchange.place_order(1, "buy", 100, 3), trades=3)


@pytest.mark.slow
async def test_a_node_without_state_overrides_rejects_no_order_and_raises_an_alert(cluster):
    exchange = await RunningMatcher.open(cluster)

    async def reject_state_overrides(call, forward):
        if len(call.params) > 2:
            raise RpcErrorReply("too many arguments, want at most 2", -32602)
        return await forward(call)

    exchange.node.on("eth_call", reject_state_overrides)
    orders = [await exchange.place_order(trader_index, "sell", 100, 1) for trader_index in range(5)]
    await exchange.wait_for_alert("probes_refused")
    await exchange.assert_matches_chain(*orders, await exchange.place_order(5, "buy", 100, 5), trades=5)
