"""A failed settlement cancels the order at fault. Other orders keep their priority."""

from functools import partial

import pytest

from surefill_infra.evm.values import ONE
from tests.matcher.running import IOC, SYMBOL, RunningMatcher, format_market_toml
from tests.matcher.test_intake import OTHER, SESSION_KEY
from tests.matcher.test_unknown_outcomes import list_posted_ids
from tests.support.node_faults import SIMULATIONS
from tests.support.node_proxy import RpcErrorReply

REVERTS = "0x60006000fd"


async def test_the_order_at_fault_is_cancelled_and_the_others_keep_their_priority(exchange, net):
    traders, wallet = net.traders, net.create_wallet(net.traders[7])
    net.register_session_key(SESSION_KEY.address, traders[2].address)

    def fill_externally(amount, *, nonce, size):
        maker_order = net.sign_order(
            traders[3], nonce=nonce, price=100 * ONE, amount=size * ONE, is_bid=False
        )
        other = net.sign_order(traders[0], nonce=nonce, price=100 * ONE, amount=amount, is_bid=True)
        net.transact(
            net.matching, net.match(other, [maker_order], amount).calldata(), key=net.executor_keys[1]
        )

    cases = [
        (
            "key_revoked",
            2,
            {"session_key": SESSION_KEY},
            lambda: net.register_session_key(SESSION_KEY.address, traders[2].address, 0),
        ),
        ("overfilled", 3, {"nonce": 1001}, lambda: fill_externally(ONE, nonce=1001, size=2)),
        ("nonce_used", 3, {"nonce": 1002}, lambda: fill_externally(ONE, nonce=1002, size=5)),
        ("insufficient_funds", 4, {}, lambda: net.set_balance(traders[4].subaccount_id, "base", ONE)),
        ("insufficient_funds", 5, {}, lambda: net.set_balance(traders[5].subaccount_id, "base", 0)),
        ("signature_invalid", wallet, {}, lambda: net.rpc("anvil_setCode", wallet.address, REVERTS)),
    ]
    for index, (reason, trader_or_index, terms, invalidate) in enumerate(cases):
        early = await exchange.place_order(0, "sell", 100, 1)
        invalid = await exchange.place_order(trader_or_index, "sell", 100, 2, **terms)
        late, last = (
            await exchange.place_order(6, "sell", 100, 2),
            await exchange.place_order(0, "sell", 100, 1),
        )
        invalidate()
        taker = await exchange.place_order(1, "buy", 100, 3)
        await exchange.wait_for_order(
            invalid, status="cancelled", cancel_reason=reason, filled=0, cancelled=2
        )
        trades = await exchange.assert_matches_chain(early, late, taker, trades=2 * index + 2)
        assert [trade["maker_order_id"] for trade in trades[-2:]] == [early["order_id"], late["order_id"]]
        assert (await exchange.cancel(last, traders[0].signer))["order"]["cancelled_amount"] == "1"

    now = int(net.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16)
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair(expiry=now + 1000)
    await exchange.wait_for_pooled_reservation()
    net.rpc("evm_increaseTime", 2000)
    async with exchange.chain.mine_in_background():
        await exchange.wait_for_order(taker, cancel_reason="expired", cancelled=1)
    await exchange.wait_for_order(maker, status="open", remaining=10)


@pytest.mark.slow
async def test_the_underfunded_side_is_identified_for_any_missing_asset(cluster, net, tmp_path):
    """The funds are removed after the order is placed."""
    (tmp_path / "fees.toml").write_text(format_market_toml(SYMBOL, net.asset, maker_fee_bps=4))
    exchange = await RunningMatcher.open(cluster, MARKETS_FILE=tmp_path / "fees.toml")
    place = partial(exchange.place_order, worst_fee=ONE)
    accounts = [trader.subaccount_id for trader in net.traders]

    async def assert_attributed(trader_or_index, side, emptied_balances, counterparty, **terms):
        invalid = await place(trader_or_index, side, 100, 1, **terms)
        for account, asset in emptied_balances:
            net.set_balance(accounts[account], asset, 0)
        valid = await place(counterparty, "buy" if side == "sell" else "sell", 100, 1)
        await exchange.wait_for_order(invalid, cancel_reason="insufficient_funds")
        await exchange.wait_for_order(valid, status="open", remaining=1)
        await exchange.cancel(valid, net.traders[counterparty].signer)

    await assert_attributed(2, "sell", [(2, "base"), (2, "quote"), (3, "base")], 3)
    await assert_attributed(4, "buy", [(4, "base"), (4, "quote"), (5, "quote")], 5)
    await assert_attributed(
        6, "sell", [(6, "quote")], 0, recipient_id=net.create_subaccount(net.traders[6].address)
    )
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 3


async def test_a_single_wrong_node_response_is_attributed_to_no_trader(exchange, net):
    ask = await exchange.place_order(2, "sell", 100, 1)
    net.set_balance(net.traders[2].subaccount_id, "base", 0)
    corruptions = iter(range(1))

    async def corrupt_owners_once(call, forward):
        response = await forward(call)
        if call.params[1] == "latest" or "to" in call.params[0] or next(corruptions, None) is None:
            return response
        return "0x" + ("01" + "00" * 32) * (len(response) // 66)

    exchange.node.on("eth_call", corrupt_owners_once)
    bid = await exchange.place_order(0, "buy", 100, 1)
    await exchange.wait_for_order(ask, cancel_reason="insufficient_funds")
    await exchange.wait_for_order(bid, status="open", remaining=1)
    assert next(corruptions, None) is None


@pytest.mark.slow
async def test_with_an_unknown_selector_the_pair_is_parked_and_both_orders_trade_with_others(cluster, node):
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    await exchange.executor.start(RPC_URL=node.url)
    bodies = exchange.build_order_body(0, "sell", 100, 10), exchange.build_order_body(1, "buy", 100, 2)

    async def revert_with_unknown_selector(call, forward):
        text = str(call.params)
        if not all(body["signature"][2:] in text for body in bodies):
            return await forward(call)
        if call.method == "eth_simulateV1":
            raise RpcErrorReply("the method does not exist", -32601)
        raise RpcErrorReply("execution reverted", 3, "0xdeadbeef" + OTHER[2:])

    for proxy in (node, exchange.node):
        proxy.on(SIMULATIONS, revert_with_unknown_selector)
    maker, taker = [await exchange.post(body) for body in bodies]
    await exchange.wait_for_alert("pair_parked")
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 4
    assert await exchange.get_book() == [[("100", "2")], [("100", "10")]]
    others = await exchange.place_order(2, "buy", 100, 1), await exchange.place_order(3, "sell", 100, 1)
    await exchange.assert_matches_chain(maker, taker, *others, trades=2)
    await exchange.wait_for_order(taker, status="open", filled=1)
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 6


@pytest.mark.slow
async def test_a_fill_above_its_markets_typical_gas_still_settles(exchange, net):
    maker, first = await exchange.place_pair()
    await exchange.assert_matches_chain(maker, first, trades=1)
    net.set_burn(3_000_000)
    await exchange.assert_matches_chain(
        maker, await exchange.place_order(1, "buy", 100, 1, extra=IOC), trades=2
    )
    assert set((await exchange.get_owners())["failures"]) == {"gas_cap"}


@pytest.mark.slow
async def test_an_error_that_fails_every_trade_halts_the_market_until_it_ends(exchange, net):
    for other_maker in (3, 4):
        await exchange.place_order(other_maker, "sell", 105, 1)
    net.set_burn(10**12)
    maker, taker = await exchange.place_pair()
    await exchange.wait_for_alert("market_halted")
    assert (await exchange.matcher.get("/v1/ticker"))["halted"]
    assert (await exchange.place_order(2, "buy", 100, 1, extra=IOC))["cancel_reason"] == "market_halted"
    exchange.matcher.kill()
    await exchange.matcher.start()
    await exchange.wait_for_alert("market_halted")
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 2
    net.set_burn(0)
    await exchange.assert_matches_chain(maker, taker, trades=1)
